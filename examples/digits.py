"""Train a small convolutional ONNX model on scikit-learn's handwritten digits, export it, and run the result.

python examples/digits.py [FOLDER]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from sklearn.datasets import load_digits

import sardonyx as sx

NETWORK = """
<ir_version: 10, opset_import: ["" : 21]>
digits (float[batch, 1, 8, 8] image) => (float[batch, 10] scores) {
    a = Conv <pads = [1, 1, 1, 1]> (image, conv1_weight, conv1_bias)
    b = Relu(a)
    c = Conv <pads = [1, 1, 1, 1]> (b, conv2_weight, conv2_bias)
    d = Relu(c)
    e = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (d)
    f = Flatten(e)
    scores = Gemm <transB = 1> (f, dense_weight, dense_bias)
}
"""
EPOCHS = 12
GOAL = 0.97


def untrained_model(generator):
    model = onnx.parser.parse_model(NETWORK)
    for layer, shape in {"conv1": (16, 1, 3, 3), "conv2": (32, 16, 3, 3), "dense": (10, 512)}.items():
        weight = generator.normal(0, np.sqrt(2 / np.prod(shape[1:])), shape)
        for name, array in (("weight", weight), ("bias", np.zeros(shape[0]))):
            model.graph.initializer.append(onnx.numpy_helper.from_array(array.astype(np.float32), f"{layer}_{name}"))
    return model


def main(folder):
    generator = np.random.default_rng(0)
    digits = load_digits()
    images, labels = (digits.images[:, None] / 16).astype(np.float32), digits.target
    held_out, training = np.split(generator.permutation(len(labels)), [len(labels) // 5])

    trainer = sx.Trainer(untrained_model(generator), loss="cross_entropy", optimizer=sx.optim.AdamW())
    steps = EPOCHS * trainer.steps_per_epoch(images[training], labels[training])
    trainer.optimizer.lr = sx.optim.CosineDecay(5e-3, steps, warmup=20)
    trainer.fit(images[training], labels[training], epochs=EPOCHS, progress=True)
    path = Path(folder) / "digits.onnx"
    trainer.export(path)

    (scores,) = sx.Evaluator(path).run(None, {"image": images[held_out]})
    accuracy = np.mean(scores.argmax(1) == labels[held_out])
    print(f"{path.name} reads {accuracy:.1%} of {len(held_out)} held-out digits correctly")
    return 0 if accuracy >= GOAL else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(sys.argv[1] if len(sys.argv) > 1 else temporary))
