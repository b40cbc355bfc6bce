"""Ways to run a separable filter."""
