"""`unfold` and `fold`."""
