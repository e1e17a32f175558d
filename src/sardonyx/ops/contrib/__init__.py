"""The operators of com.microsoft that optimized models use. ONNX Runtime says what they mean."""
