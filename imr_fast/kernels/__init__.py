"""Each operation in plain PyTorch, its fused versions, and the choice among them."""
