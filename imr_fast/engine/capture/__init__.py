"""CUDA graphs of work that may hold other people's code, and so is checked first."""
