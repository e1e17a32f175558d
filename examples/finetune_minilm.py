"""Fine-tune MiniLM's inference file from the hub, so that questions land near their answers.

python examples/finetune_minilm.py [RESULT.onnx]

It needs the extras `examples` and `onnxruntime`, and no PyTorch.
"""

import sys

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import sardonyx as sx

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
#: A made-up company's code names, which the pretrained model cannot know.
PAIRS = [
    ("What is Heron?", "The service that sends invoices to customers."),
    ("What is Basalt?", "The nightly backup of every database."),
    ("What is Juniper?", "The tool that schedules interviews."),
    ("What is Comet?", "The dashboard of delivery times."),
    ("What is Walnut?", "The library that resizes product photos."),
    ("What is Lantern?", "The alarm for failed logins."),
]


def matching_loss(states, target):
    """Cross-entropy over the similarities of each question to all answers. `target` weighs each text's tokens."""
    b = states.builder
    means = b.ReduceSum(states * b.Unsqueeze(target, [-1]), [1], keepdims=0)
    questions, answers = b.multi("Split", b.LpNormalization(means), outputs=2, num_outputs=2)
    logarithms = b.LogSoftmax(questions @ b.Transpose(answers) * 20)
    return -b.ReduceSum(logarithms * b.EyeLike(logarithms), [1], keepdims=0)


def matches(path, feeds, shares):
    """How many questions are nearest to their own answer, when ONNX Runtime runs the model."""
    states = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, feeds)[0]
    means = (states * shares[..., None]).sum(1)
    questions, answers = np.split(means / np.linalg.norm(means, axis=1, keepdims=True), 2)
    return int(np.sum((questions @ answers.T).argmax(1) == np.arange(len(questions))))


def main(result):
    model = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    texts = tokenizer.encode_batch([text for side in zip(*PAIRS, strict=True) for text in side])
    feeds = {
        "input_ids": np.array([text.ids for text in texts]),
        "attention_mask": np.array([text.attention_mask for text in texts]),
        "token_type_ids": np.array([text.type_ids for text in texts]),
    }
    shares = feeds["attention_mask"] / feeds["attention_mask"].sum(1, keepdims=True)

    trainer = sx.Trainer(model, loss=matching_loss, optimizer=sx.optim.AdamW(lr=5e-5), clip_norm=1.0)
    for step in range(1, 9):
        print(f"step {step}: loss {trainer.step(feeds, shares):.4f}")
    trainer.export(result)
    before, after = (matches(path, feeds, shares) for path in (model, result))
    print(f"of {len(PAIRS)} questions, {before} found their answer before, and {after} do in {result}")
    return 0 if after == len(PAIRS) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1] if len(sys.argv) > 1 else "minilm.trained.onnx"))
