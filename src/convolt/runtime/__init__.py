"""Describing devices; compiling and launching kernels."""
