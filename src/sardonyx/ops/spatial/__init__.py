"""Operators that slide windows over images, or sample them between pixels."""
