"""Shape inference for a whole model, as users see it: annotated protos, explained contradictions, costs."""
