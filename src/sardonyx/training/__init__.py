"""Training a model: one compiled graph for the forward pass, the backward pass and the update."""
