"""From a graph to optimized loop IR, for any processor. `pipeline.py` lists the passes."""
