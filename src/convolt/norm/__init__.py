"""Batch, group, instance and channel norms, each with a residual and an activation."""
