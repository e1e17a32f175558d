"""The operators of ai.onnx.ml: classical models, and what prepares their features."""
