"""What a compiled model needs on any device: artifacts, guards, arenas, the weight store and the cache."""
