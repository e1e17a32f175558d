"""Seeded random graphs that hold the cpu device to the reference.

python -m tests.random_graphs START COUNT
"""
