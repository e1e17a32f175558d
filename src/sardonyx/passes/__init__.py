"""Work on whole graphs: inference, pruning and rewrites."""
