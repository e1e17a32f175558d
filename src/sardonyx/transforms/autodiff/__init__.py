"""Reverse-mode differentiation. It reads ordinary nodes and writes ordinary nodes."""
