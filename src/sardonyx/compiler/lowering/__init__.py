"""From the nodes of a graph to the steps of the loop IR."""
