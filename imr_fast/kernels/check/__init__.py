"""The check at first use: each variant's values against the reference, and then its time."""
