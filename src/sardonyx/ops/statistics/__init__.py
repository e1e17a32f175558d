"""Means, norms and variances whose intermediate results neither overflow nor underflow.

The norm of [1e30, 1e30] is a float32, but the squares are not. `graphs` builds such statistics for devices to compile,
and `arrays` computes them with NumPy.
"""
