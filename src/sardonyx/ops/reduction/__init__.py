"""Operators that combine the elements along axes: reductions, rankings and running totals."""
