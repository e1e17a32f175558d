"""The part of `onnxruntime.transformers` that Optimum needs in order to run a model."""
