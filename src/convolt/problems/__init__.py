"""Frozen, hashable descriptions of work. They hold no tensors."""
