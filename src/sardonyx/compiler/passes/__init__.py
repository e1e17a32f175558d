"""Optimization passes over the loop IR."""
