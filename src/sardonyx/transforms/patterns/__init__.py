"""Small graph rewrites, one a file. Each declares the nodes that it matches, and builds their replacement."""
