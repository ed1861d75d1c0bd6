"""Accuracy and stability over depth, streamed so that no trajectory is stored."""
