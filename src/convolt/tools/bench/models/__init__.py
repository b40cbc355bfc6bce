"""Whole models, timed before and after `accelerate`."""
