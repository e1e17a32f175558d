"""A LoRA step beside PEFT's in float32, from the same weights and adapters. Dropout is off in both engines."""

import importlib
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import models
from benchmarks.engines import OURS
from benchmarks.language import files
from benchmarks.measuring import check, in_child, peak_memory, race
from benchmarks.results import Row
from benchmarks.workloads import TOLERANCE, tokens

PEFT = "PEFT"
MINILM, SMOLLM = "minilm-8x64-query-value", "smollm2-135m-int4-512-all-linear"
_TARGETS = {MINILM: ["query", "value"], SMOLLM: None}
_RANK, _ALPHA, _RATE = 8, 16, 2e-4


def measure(job, name, settings):
    with tempfile.TemporaryDirectory() as folder:
        ours = sardonyx_step(job, settings.threads, folder)
        steps = {OURS: ours, PEFT: peft_step(job, settings.threads, folder)}
    # The later losses depend on the gradients and the updates.
    losses = {engine: [step() for _ in range(2 if settings.quick else 3)] for engine, step in steps.items()}
    error = check(losses[OURS], losses[PEFT], TOLERANCE)
    return [Row(name, race(steps, settings), notes={"error": f"{error:.0e}"})]


def memory(job, name, settings):
    """The whole process's peak, with the code cache as the timed run left it."""
    peaks = {engine: in_child(peak_of_training, engine, job, settings.threads) for engine in (OURS, PEFT)}
    above = ", ".join(f"{(peak - imports) / 1e6:,.0f} MB" for peak, imports in peaks.values())
    return [Row(name, {engine: peak for engine, (peak, _) in peaks.items()}, "bytes", {"above imports": above})]


def peak_of_training(engine, job, threads):
    for name in ("sardonyx.training.trainer", "sardonyx.backends.cpu.device") if engine == OURS else ("peft",):
        importlib.import_module(name)
    imports, step = peak_memory(), (sardonyx_step if engine == OURS else peft_step)(job, threads)
    for _ in range(2):
        step()
    return peak_memory(), imports


def _batch(job):
    generator = np.random.default_rng(1)
    if job == MINILM:
        return tokens(8, 64), generator.standard_normal((8, 64, 384), np.float32)
    ids = generator.integers(0, 49152, (1, 512))
    return {"input_ids": ids}, ids


def sardonyx_step(job, threads, adapters=None):
    """The first values of the adapters are written to the folder `adapters`."""
    import sardonyx as sx

    source = (models.path_of("minilm"), "mse") if job == MINILM else (files.genai_folder("smollm2-135m"), "next_token")
    lora = sx.LoRA(_RANK, _ALPHA, _TARGETS[job])
    trainer = sx.Trainer(*source, sx.optim.AdamW(_RATE), threads=threads, lora=lora, fallback=False)
    if adapters:
        trainer.export_adapters(adapters)
    return partial(trainer.step, *_batch(job))


def peft_step(job, threads, adapters=None):
    """With the folder `adapters`, it computes just what Sardonyx does. Without, it loads nothing but its own model."""
    import peft
    import torch
    import transformers

    torch.set_num_threads(threads)
    if job == MINILM:
        base = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", add_pooling_layer=False)
    else:
        repository = files.REPOSITORIES["smollm2-135m"]
        base = transformers.AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32, use_cache=False)
        if adapters:
            from benchmarks.language.dequantizing import load_dequantized

            load_dequantized(base, Path(files.genai_folder("smollm2-135m"), "model.onnx"))
    if adapters:
        module = peft.PeftModel.from_pretrained(base, adapters, is_trainable=True).eval()
    else:
        config = peft.LoraConfig(r=_RANK, lora_alpha=_ALPHA, target_modules=_TARGETS[job] or "all-linear")
        module = peft.get_peft_model(base, config).eval()
    optimizer = torch.optim.AdamW([each for each in module.parameters() if each.requires_grad], _RATE, fused=True)
    feeds, target = _batch(job)
    ids, target = torch.from_numpy(feeds["input_ids"]), torch.from_numpy(target)

    def step():
        optimizer.zero_grad()
        if job == MINILM:
            loss = torch.nn.functional.mse_loss(module(ids).last_hidden_state, target)
        else:
            loss = module(ids, labels=target).loss
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


SUITES = {
    "lora": ("One LoRA step, rank 8", {job: partial(measure, job) for job in _TARGETS}),
    "lora-memory": ("Peak resident memory of LoRA training", {f"{SMOLLM}-memory": partial(memory, SMOLLM)}),
}
