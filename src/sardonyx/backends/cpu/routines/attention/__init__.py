"""Attention: `tiled` for many queries, `decoding` for a few, and the update of a cache."""
