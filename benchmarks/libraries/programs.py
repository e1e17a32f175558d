"""Programs that use libraries as their manuals show, and know nothing of Sardonyx.

    python programs.py REPORT.pickle SECONDS PROGRAM [ARGUMENT...]

Each program loads a library's model and returns its work, a function that gives arrays by name. The work is done once,
and then again and again for SECONDS.
"""

import logging
import pickle
import sys
import time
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

    page, reader = Image.new("RGB", (760, 200), "white"), RapidOCR()
    for row, line in enumerate(SENTENCES):
        ImageDraw.Draw(page).text((20, 20 + 60 * row), line, "black", font_size=30)

    def work():
        result = reader(np.asarray(page))
        assert "quick brown fox" in result.txts[0]
        return {"text": np.array(result.txts), "boxes": result.boxes, "scores": np.array(result.scores)}

    return work


def fastembed(folder):
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    name = "Xenova/all-MiniLM-L6-v2"
    TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), dim=384)
    model = TextEmbedding(name, specific_model_path=folder)
    passages = [" ".join(SENTENCES[index % 3 :] * (1 + index % 4)) for index in range(16)]
    return lambda: {"passages": np.array([*model.embed(passages)]), "query": next(iter(model.embed(SENTENCES[1])))}


def magika():
    from magika import Magika

    root, detector = Path(__file__).parents[2], Magika()

    def work():
        results = detector.identify_paths([Path(__file__), root / "README.md", root / "pyproject.toml"])
        results.append(detector.identify_bytes((root / "Makefile").read_bytes()))
        assert results[0].output.label == "python"
        labels, scores = zip(*((str(each.output.label), each.score) for each in results), strict=True)
        return {"labels": np.array(labels), "scores": np.array(scores)}

    return work


def silero_vad():
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    model = load_silero_vad(onnx=True)
    sounds = {rate: torch.from_numpy(voiced_sound(3, rate)) for rate in (16000, 8000)}

    def work():
        results = {}
        for rate, sound in sounds.items():
            spans = get_speech_timestamps(sound, model, sampling_rate=rate, min_speech_duration_ms=50)
            results[f"spans at {rate}"] = np.array([[each["start"], each["end"]] for each in spans])
            results[f"probabilities at {rate}"] = model.audio_forward(sound, rate).numpy()
        assert results["spans at 16000"].size
        return results

    return work


def piper(path):
    from piper import PiperVoice, SynthesisConfig

    voice, no_noise = PiperVoice.load(path), SynthesisConfig(noise_scale=0, noise_w_scale=0)

    def work():
        chunks = voice.synthesize(f"Hello there. {SENTENCES[0]}", no_noise)
        return {"sound": np.concatenate([chunk.audio_float_array for chunk in chunks])}

    return work


def t5(folder, calls="run"):
    from optimum.onnxruntime import ORTModelForSeq2SeqLM
    from transformers import AutoTokenizer

    prompts = [f"translate English to German: {each}" for each in SENTENCES[:2]]
    inputs = AutoTokenizer.from_pretrained(folder)(prompts, padding=True, return_tensors="pt")
    return greedy(ORTModelForSeq2SeqLM.from_pretrained(folder, use_io_binding=calls == "IOBinding"), inputs)


def whisper(folder, calls="run"):
    from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
    from transformers import AutoProcessor

    inputs = AutoProcessor.from_pretrained(folder)(voiced_sound(3), sampling_rate=16000, return_tensors="pt")
    return greedy(ORTModelForSpeechSeq2Seq.from_pretrained(folder, use_io_binding=calls == "IOBinding"), inputs)


def greedy(model, inputs, tokens=32):
    import torch

    settings = {"min_new_tokens": tokens, "max_new_tokens": tokens, "return_dict_in_generate": True}

    def work():
        output = model.generate(**inputs, **settings, output_logits=True)
        return {"tokens": output.sequences.numpy(), "logits": torch.stack(output.logits).numpy()}

    return work


def main(destination, seconds, program, *arguments):
    logging.getLogger("sardonyx").addHandler(logging.StreamHandler())
    logging.getLogger("sardonyx").setLevel(logging.INFO)
    work = globals()[program](*arguments)
    first = last = work()
    times = []
    while sum(times) < float(seconds):
        start = time.perf_counter()
        last = work()
        times.append(time.perf_counter() - start)
    report = {"engine": sys.modules["onnxruntime"].__name__, "first": first, "last": last, "times": times}
    Path(destination).write_bytes(pickle.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
