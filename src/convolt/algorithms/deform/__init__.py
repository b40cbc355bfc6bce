"""Deformable convolution: as launches of our kernels, and from torch's operations."""
