"""Examples of any task, in memory or on disk."""
