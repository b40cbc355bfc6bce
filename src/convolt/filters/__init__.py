"""Separable filters: blurs, Laplacians and any other windows."""
