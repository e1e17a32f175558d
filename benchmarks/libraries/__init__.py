"""Unchanged libraries that import `onnxruntime`: short programs that use them, and their model files."""
