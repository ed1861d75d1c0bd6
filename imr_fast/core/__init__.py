"""What every layer shares: models, tasks, loops, noise and tensors. It imports no sibling."""
