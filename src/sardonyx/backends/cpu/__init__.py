"""The cpu device: graphs become fused machine code for the host, through LLVM."""
