"""Saving models, and loading ours and upstream's."""
