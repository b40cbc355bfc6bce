"""Convolution algorithms, one a file, and the routes of the other operators."""
