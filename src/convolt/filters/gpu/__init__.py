"""Separable filters on the GPU: a launch for an image, two for a volume, whatever the batch."""
