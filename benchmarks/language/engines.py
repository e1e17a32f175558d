"""What the generation suite runs in fresh processes. Nothing heavy is imported before an engine asks for it."""

import json
import resource
import subprocess
import time
from pathlib import Path

OURS, GENAI, LLAMA = "Sardonyx", "ONNX Runtime GenAI", "llama.cpp Q4_0"
QUESTION = "Why is the sky blue?"


def _sardonyx():
    import tokenizers  # noqa: F401

    from sardonyx import Generator
    from sardonyx.backends.cpu import device  # noqa: F401

    def load(folder, threads):
        generator = Generator(folder, threads)
        return lambda prompt, count: generator.stream(prompt, count, temperature=0, stop_tokens=())

    return load


def _genai():
    import onnxruntime_genai as genai

    genai.disable_telemetry_events()

    def load(folder, threads):
        config = genai.Config(folder)
        config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
        model = genai.Model(config)

        def stream(prompt, count):
            tokens = genai.Tokenizer(model).encode(prompt) if isinstance(prompt, str) else prompt
            parameters, length = genai.GeneratorParams(model), len(tokens) + count
            parameters.set_search_options(do_sample=False, min_length=length, max_length=length)
            generator = genai.Generator(model, parameters)
            generator.append_tokens(tokens)
            for _ in range(count):
                generator.generate_next_token()
                yield int(generator.get_next_tokens()[0])

        return stream

    return load


#: Each imports its engine, and gives `load(folder, threads)`, which gives `stream(prompt, count)`.
ENGINES = {OURS: _sardonyx, GENAI: _genai}


def time_generation(engine, folder, threads, lengths, count):
    """For each length, the seconds a token of the prompt and of `count` after it. Then the memory above imports."""
    import numpy as np

    from benchmarks.measuring import peak_memory

    random, load = np.random.default_rng(0), ENGINES[engine]()
    before = peak_memory()
    stream, times = load(folder, threads), []
    for length in (32, *lengths):  # The first is a warm-up. No two prompts share a prefix.
        prompt = random.integers(100, 40_000, length).tolist()
        start = time.perf_counter()
        first, *_, last = (time.perf_counter() for _ in stream(prompt, count + 1))
        times.append([(first - start) / length, (last - first) / count])
    return times[1:], peak_memory() - before


def time_llama_cpp(program, file, threads, lengths, count):
    """The same from llama-bench, which draws no tokens. Its memory is that of the whole process."""

    def bench(*options):
        command = [program, "-m", file, "-t", threads, "-r", 1, "-o", "json", "--no-warmup", *options]
        output = subprocess.check_output([*map(str, command)], stderr=subprocess.DEVNULL)
        return [1 / test["avg_ts"] for test in json.loads(output)][1:]

    listed = ",".join(map(str, (32, *lengths)))
    prompts, tokens = bench("-p", listed, "-n", 0), bench("-p", 0, "-n", count, "-d", listed)
    return [*zip(prompts, tokens, strict=True)], resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss << 10


def time_first_token(engine, folder, threads):
    """The seconds for the imports, and from there to the first token of the answer to a text."""
    start = time.perf_counter()
    load = ENGINES[engine]()
    imported = time.perf_counter()
    next(load(folder, threads)(QUESTION, 64))
    return imported - start, time.perf_counter() - imported


def perplexities(folder, threads, length):
    """On the start of prose.txt: by ONNX Runtime in one run, and by Sardonyx a token at a time and in one run."""
    import numpy as np
    import onnxruntime

    import sardonyx as sx
    from sardonyx.generation.folder import open_folder
    from sardonyx.generation.language_model import LanguageModel
    from sardonyx.generation.session import Session
    from sardonyx.generation.tokenizer import Tokenizer

    onnxruntime.disable_telemetry_events()
    files = open_folder(folder)
    tokens = Tokenizer(files).encode(Path(__file__).with_name("prose.txt").read_text(encoding="utf-8"))[: length + 1]
    model, given = LanguageModel(files, threads), np.array([tokens[:-1]])
    feeds = {state.past: np.zeros(state.shape, state.dtype) for state in model.interface.states}
    feeds |= {"input_ids": given, "attention_mask": np.ones_like(given)}

    def perplexity(rows):
        losses = [
            np.logaddexp.reduce(row.astype(float)) - row[token] for row, token in zip(rows, tokens[1:], strict=True)
        ]
        return float(np.exp(np.mean(losses)))

    options, session = onnxruntime.SessionOptions(), Session(model)
    options.intra_op_num_threads = threads
    return [
        perplexity(onnxruntime.InferenceSession(files.decoder, options).run(["logits"], feeds)[0][0]),
        perplexity([session.read(tokens[:1]), *map(session.append, tokens[1:-1])]),
        perplexity(sx.Evaluator(files.decoder, threads=threads).run(["logits"], feeds)[0][0]),
    ]
