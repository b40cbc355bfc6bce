"""Dense, grouped, depthwise and transposed convolution, and its gradients."""
