"""The routes that run a separable filter."""
