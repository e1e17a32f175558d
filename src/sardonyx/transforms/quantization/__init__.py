"""Rewrites that make quantized layers compute in integers, and that lower the precision of float32 ones."""
