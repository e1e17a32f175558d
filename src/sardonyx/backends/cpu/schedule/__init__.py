"""From fused loops to calls: which kernel, with which arguments, in how many tasks."""
