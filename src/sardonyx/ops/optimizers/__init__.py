"""Operators that update weights from their gradients."""
