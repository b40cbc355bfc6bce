"""Choosing by measurement, for `tune=True`."""
