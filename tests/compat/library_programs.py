"""Programs that use libraries as their manuals show, and know nothing of Sardonyx.

python library_programs.py RESULT.pickle PROGRAM [ARGUMENT...]
"""

import logging
import pickle
import sys
from pathlib import Path

import numpy as np

SENTENCES = [
    "The quick brown fox jumps over the lazy dog.",
    "Invoice 2048 is due",
    "A rather longer line, with a comma.",
]


def voiced_sound(seconds, rate=16000):
    """Harmonics of a wandering pitch under two formants, in bursts: enough like speech to move a detector."""
    time = np.arange(seconds * rate) / rate
    phase = 2 * np.pi * np.cumsum(120 + 25 * np.sin(5 * time)) / rate
    formants = 600 + 250 * np.sin(9 * time), 1500 + 500 * np.sin(7 * time)
    wave = sum(np.sin(k * phase) / (1 + ((120 * k - each) / 120) ** 2) for k in range(1, 25) for each in formants)
    return (0.15 * wave * np.maximum(np.sin(4 * time), 0)).astype(np.float32)


def rapidocr():
    from PIL import Image, ImageDraw
    from rapidocr import RapidOCR

    page = Image.new("RGB", (760, 200), "white")
    for row, line in enumerate(SENTENCES):
        ImageDraw.Draw(page).text((20, 20 + 60 * row), line, "black", font_size=30)
    result = RapidOCR()(np.asarray(page))
    assert "quick brown fox" in result.txts[0]
    return {"text": np.array(result.txts), "boxes": result.boxes, "scores": np.array(result.scores)}


def fastembed(folder):
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    name = "Xenova/all-MiniLM-L6-v2"
    TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), dim=384)
    return {"vectors": np.array([*TextEmbedding(name, specific_model_path=folder).embed(SENTENCES, batch_size=2)])}


def magika():
    from magika import Magika

    root, detector = Path(__file__).parents[2], Magika()
    results = detector.identify_paths([Path(__file__), root / "README.md", root / "pyproject.toml"])
    results.append(detector.identify_bytes((root / "Makefile").read_bytes()))
    assert results[0].output.label == "python"
    labels, scores = zip(*((str(each.output.label), each.score) for each in results), strict=True)
    return {"labels": np.array(labels), "scores": np.array(scores)}


def silero_vad():
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    model, results = load_silero_vad(onnx=True), {}
    for rate in (16000, 8000):
        sound = torch.from_numpy(voiced_sound(3, rate))
        spans = get_speech_timestamps(sound, model, sampling_rate=rate, min_speech_duration_ms=50)
        results[f"spans at {rate}"] = np.array([[each["start"], each["end"]] for each in spans])
        results[f"probabilities at {rate}"] = model.audio_forward(sound, rate).numpy()
    assert results["spans at 16000"].size
    return results


def piper(path):
    from piper import PiperVoice, SynthesisConfig

    chunks = PiperVoice.load(path).synthesize("Hello there. It works.", SynthesisConfig(noise_scale=0, noise_w_scale=0))
    return {"sound": np.concatenate([chunk.audio_float_array for chunk in chunks])}


def generate(model, inputs):
    """Greedy decoding, through `run` and then through `IOBinding`."""
    import torch

    results = {}
    for model.use_io_binding in (False, True):
        output = model.generate(**inputs, max_new_tokens=8, return_dict_in_generate=True, output_logits=True)
        results[f"tokens, {model.use_io_binding=}"] = output.sequences.numpy()
        results[f"logits, {model.use_io_binding=}"] = torch.stack(output.logits).numpy()
    return results


def optimum_t5(folder):
    from optimum.onnxruntime import ORTModelForSeq2SeqLM
    from transformers import AutoTokenizer

    prompts = [f"translate English to German: {each}" for each in SENTENCES[:2]]
    inputs = AutoTokenizer.from_pretrained(folder)(prompts, padding=True, return_tensors="pt")
    return generate(ORTModelForSeq2SeqLM.from_pretrained(folder), inputs)


def optimum_whisper(folder):
    from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
    from transformers import AutoProcessor

    inputs = AutoProcessor.from_pretrained(folder)(voiced_sound(3), sampling_rate=16000, return_tensors="pt")
    return generate(ORTModelForSpeechSeq2Seq.from_pretrained(folder), inputs)


if __name__ == "__main__":
    destination, program, *arguments = sys.argv[1:]
    logging.getLogger("sardonyx").addHandler(logging.StreamHandler())
    logging.getLogger("sardonyx").setLevel(logging.INFO)
    results = globals()[program](*arguments)
    Path(destination).write_bytes(pickle.dumps((sys.modules["onnxruntime"].__name__, results)))
