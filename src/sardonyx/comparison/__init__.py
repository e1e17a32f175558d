"""Finds where two engines, or two models, disagree, and whose fault it is."""
