"""Stand-ins for parts of the onnx package, with its names and call shapes: change the import, keep the code."""
