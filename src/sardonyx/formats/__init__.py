"""Models, external data, tensors and tables, to and from files."""
