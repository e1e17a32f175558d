"""Small models for pictures and for text, and files of examples that they can learn."""

import csv

import numpy as np
import onnx
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.support.trainable import text_model

COLOURS = {"red": (220, 30, 30), "green": (30, 220, 30), "blue": (30, 30, 220)}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "good", "great", "bad", "awful", "the", "film", "was"]


def picture_classifier(batch=1, size=8):
    """As PyTorch exports one: the batch size is also in the Reshape."""
    nodes = "c = Conv(x, w) r = Relu(c) p = GlobalAveragePool(r) f = Reshape(p, flat) y = Gemm<transB = 1>(f, fc, bias)"
    text = f"(float[{batch}, 3, {size}, {size}] x) => (float[{batch}, 7] y) {{ {nodes} }}"
    return text_model(text, w=(16, 3, 3, 3), fc=(7, 16), bias=(7,), flat=np.array([batch, 16]))


def write_pictures(folder, count=10):
    generator = np.random.default_rng(0)
    for name, colour in COLOURS.items():
        (folder / name).mkdir(parents=True)
        for index in range(count):
            pixels = generator.normal(colour, 10, (*generator.integers(9, 20, 2), 3)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{index}.{('png', 'JPG', 'bmp', 'webp')[index % 4]}")
    return folder


def text_encoder(opset=21, batch="n"):
    inputs = ", ".join(f"int64[{batch}, t] {name}" for name in ("input_ids", "attention_mask", "token_type_ids"))
    nodes = """w = Gather(words, input_ids) s = Gather(segments, token_type_ids) e = Add(w, s)
        h = MatMul(e, dense) last_hidden_state = Tanh(h)"""
    text = f"({inputs}) => (float[{batch}, t, 12] last_hidden_state) {{ {nodes} }}"
    return text_model(text, opset, words=(len(WORDS), 12), segments=(2, 12), dense=(12, 12))


def write_text_encoder(folder):
    """Laid out as on the hub. Like MiniLM's, the tokenizer pads and cuts of its own accord."""
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.enable_padding(length=5)
    tokenizer.enable_truncation(5)
    (folder / "onnx").mkdir(parents=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    onnx.save(text_encoder(), folder / "onnx/model.onnx")
    return folder


def write_reviews(path, count=60):
    generator = np.random.default_rng(0)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "review", "label"])
        for index in range(count):
            word = ("good", "great", "bad", "awful")[index % 4]
            text = " ".join([*["the", "film", "was"][: generator.integers(1, 4)], word])
            writer.writerow([index, text, "positive" if index % 4 < 2 else "negative"])
    return path
