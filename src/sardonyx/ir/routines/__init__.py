"""Descriptions of routines, by family; see `primitives.Routine`."""
