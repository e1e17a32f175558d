"""Operators that combine the elements along axes: reductions, top-k and running totals."""
