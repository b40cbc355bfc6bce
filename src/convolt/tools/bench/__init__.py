"""Measuring convolt beside PyTorch. The public face of this package is `convolt bench`."""
