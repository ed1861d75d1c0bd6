"""The vocabulary. It imports no sibling."""
