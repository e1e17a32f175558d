"""Embed sentences with MiniLM, and rank them by their similarity to a query.

python examples/similarity.py ["QUERY" ["SENTENCE" ...]]

It needs the extra `examples`, and downloads the model (90 MB) from huggingface.co on first use.
"""

import sys

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import sardonyx as sx

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
QUERY = "How do I get my money back?"
SENTENCES = [
    "The museum is closed on Mondays.",
    "Whisk the eggs before you add the flour.",
    "Refunds are paid within five days of a return.",
    "Your parcel has left our warehouse.",
    "Interest rates rose again this quarter.",
]


def embed(texts):
    """A unit vector for each text: the mean of its tokens' states."""
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    encoded = tokenizer.encode_batch(texts)
    mask = np.array([text.attention_mask for text in encoded])
    feeds = {"input_ids": [text.ids for text in encoded], "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}

    (states,) = sx.Evaluator(hf_hub_download(REPOSITORY, "onnx/model.onnx")).run(None, feeds)
    sums = (states * mask[..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main(query=QUERY, *sentences):
    sentences = sentences or SENTENCES
    vectors = embed([query, *sentences])
    print(query)
    for similarity, sentence in sorted(zip(vectors[1:] @ vectors[0], sentences, strict=True), reverse=True):
        print(f"{similarity:6.2f}  {sentence}")


if __name__ == "__main__":
    main(*sys.argv[1:])
