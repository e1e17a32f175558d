"""Operators in which each output element depends only on the input elements at the same index."""
