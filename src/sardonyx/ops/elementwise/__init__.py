"""Operators in which each output element depends only on the elements at its own place."""
