"""From a graph to a list of loops: lowering and fusion, both on symbolic sizes."""
