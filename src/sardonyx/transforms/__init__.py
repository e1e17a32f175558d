"""Graph to graph: inference, pruning, rewrites and differentiation."""
