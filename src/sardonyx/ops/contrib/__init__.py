"""The operators of com.microsoft that optimized models use. They mean what ONNX Runtime computes."""
