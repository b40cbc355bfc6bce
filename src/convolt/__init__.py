"""Fast convolution kernels for PyTorch."""
