"""Deformable convolution and its gradients."""
