"""Training from scratch and fine-tuning, resumable, on one device or many."""
