"""The reference device: NumPy, one node at a time. It says what is right."""
