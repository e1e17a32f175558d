"""Values outside a run: read from files, written to them, or generated for a model."""
