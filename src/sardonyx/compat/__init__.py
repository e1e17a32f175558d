"""Drop-in replacements for parts of the onnx package, with its names and signatures. Only the import changes."""
