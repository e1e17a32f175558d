"""The logits of a folder's model from ONNX Runtime, each from a run over the whole sequence with no past."""

import json

import numpy as np
import onnxruntime as ort

from sardonyx.generation.folder import open_folder
from sardonyx.generation.language_model import LanguageModel
from sardonyx.generation.session import Session

_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}


def _session(path):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return ort.InferenceSession(path, options)


class Oracle:
    def __init__(self, folder):
        first = next(path for name in ("model.onnx", "decoder_model.onnx") if (path := folder / name).exists())
        self._decoder = _session(first)
        self._encoder = _session(path) if (path := folder / "encoder_model.onnx").exists() else None
        path = folder / "genai_config.json"
        self._settings = json.loads(path.read_text())["model"]["decoder"] if path.exists() else {}

    def logits(self, tokens, source=()):
        given = {
            "input_ids": np.array([tokens]),
            "attention_mask": np.ones((1, len(tokens)), np.int64),
            "position_ids": np.arange(len(tokens))[None],
        }
        if self._encoder:
            mask = given["encoder_attention_mask"] = np.ones((1, len(source)), np.int64)
            feeds = {"input_ids": np.array([source]), "attention_mask": mask}
            given["encoder_hidden_states"] = self._encoder.run(None, feeds)[0]
        # A cache that evicts must hold its window.
        rows = (
            len(tokens) + self._settings["sliding_window"]["window_size"] if "sliding_window" in self._settings else 0
        )
        for each in self._decoder.get_inputs():
            if each.name.startswith("past"):
                sizes = [1, None, rows, self._settings.get("head_size")]
                shape = [size if isinstance(size, int) else sizes[axis] for axis, size in enumerate(each.shape)]
                given[each.name] = np.zeros(shape, _TYPES[each.type])
        feeds = {each.name: given[each.name] for each in self._decoder.get_inputs()}
        return self._decoder.run(["logits"], feeds)[0][0, -1].astype(np.float32)

    def greedy(self, tokens, count, source=()):
        tokens = list(tokens)
        for _ in range(count):
            tokens.append(int(self.logits(tokens, source).argmax()))
        return tokens[-count:]


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(3, 259, count).tolist()


def assert_same_logits(folder, tolerance=1e-4, *, fallback=False):
    """Takes one session through a prompt, single tokens, shared prefixes, chunks and a growing cache."""
    model, oracle = LanguageModel(open_folder(folder), threads=1, fallback=fallback), Oracle(folder)
    session, text = Session(model), random_tokens(530)
    prompts = [text[:21], text[:45], [*text[:30], 7], [*text[:9], *text[:4]], text[:509], text[5:6], text[5:6]]
    for index, tokens in enumerate(prompts):
        source = tuple(random_tokens(9 + index // 3, seed=index // 3)) if model.has_encoder else ()
        logits = session.read(tokens, source)
        for token in random_tokens(6, seed=index):
            expected = oracle.logits(tokens, source)
            np.testing.assert_allclose(logits, expected, rtol=0, atol=tolerance * abs(expected).max())
            logits, tokens = session.append(token), [*tokens, token]
    return model
