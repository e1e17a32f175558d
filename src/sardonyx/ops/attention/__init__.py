"""Attention in its several forms, and the building blocks that the contrib operators share with them."""
