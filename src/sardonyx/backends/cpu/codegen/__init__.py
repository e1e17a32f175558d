"""LLVM IR for each kernel. A kernel is a small frozen description, and its code depends on nothing else."""
