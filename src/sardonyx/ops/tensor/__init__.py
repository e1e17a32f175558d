"""Operators that make, reshape, cut and index tensors."""
