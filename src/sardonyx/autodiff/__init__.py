"""Reverse-mode differentiation of graphs. It emits ordinary nodes."""
