"""Damaged models for the loader and both devices. A long run: `python -m tests.fuzzing --minutes 20`."""
