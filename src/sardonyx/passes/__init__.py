"""Graph to graph: inference, expansion, folding and pruning."""
