"""What the Triton kernels of several operations share. Each module here imports Triton."""
