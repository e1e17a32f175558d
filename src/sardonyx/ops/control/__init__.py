"""Operators that run subgraphs: branches and loops."""
