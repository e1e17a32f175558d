"""Gives a transformers model the very weights that a 4-bit file from GenAI's builder stands for."""

import numpy as np
import onnx
import torch


def load_dequantized(module, path):
    graph = onnx.load(path).graph
    arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for node in (each for each in graph.node if each.op_type == "MatMulNBits"):
        packed, scales = (
            arrays[name] for name in node.input[1:]
        )  # There are no zero points, and the middle code is 8.
        codes = np.stack([packed & 15, packed >> 4], -1).reshape(*packed.shape[:2], -1)
        matrix = torch.from_numpy(((codes - np.float32(8)) * scales.reshape(len(codes), -1, 1)).reshape(len(codes), -1))
        name = node.input[1].split(".MatMul.")[0].replace(".attn.", ".self_attn.")
        names = [name.replace("qkv", part) for part in "qkv"] if "qkv" in name else [name]
        weights = [module.get_submodule(each).weight for each in names]
        for weight, rows in zip(weights, matrix.split([len(each) for each in weights]), strict=True):
            weight.data.copy_(rows)
