"""Models in memory: loading, value types, symbolic dimensions and a graph builder."""
