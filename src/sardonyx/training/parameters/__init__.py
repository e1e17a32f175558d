"""Recovering a network's parameters from an inference file.

ONNX does not mark parameters, and exporters blur them further: they store equal tensors once, fold transposes and
broadcasts into copies, and drop biases that are zero. `recovery.recover` undoes that, in these steps:

- `restoration` puts back what torch.export's metadata shows to be missing;
- `nesting` gives each tensor inside an If, Loop or Scan a name of its own;
- `separation` gives a tensor of its own to each group of uses that may be another parameter;
- `classification` says which tensors are weights: from the exporter's `provenance`, or else from their `usage`, their
  `names` and their `contents`;
- `tying` finds the weights that are copies of one parameter.

`selection` then applies the user's `trainable`.
"""
