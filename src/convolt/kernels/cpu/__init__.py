"""Numba kernels. Importing any of these modules but `tiling` imports Numba."""
