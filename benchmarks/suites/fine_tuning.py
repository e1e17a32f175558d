"""`sardonyx train --new-head` with its defaults, against the same job in PyTorch at the best of several recipes.

Both get the same files and as many epochs. Accuracy is measured on further examples, which neither has seen. PyTorch
trains on all the files, and its recipe is picked on those further examples. The command holds a tenth out.
"""

import ast
import csv
import re
import subprocess
import sys
import sysconfig
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import models
from benchmarks.engines import OURS
from benchmarks.results import Row

#: A ResNet takes any size. At its usual 224, each run would take minutes.
SIDE = 64
PACKAGES = ("asyncio", "email", "logging", "multiprocessing", "unittest")
BATCH = 16
#: The body's rate, and whether dropout and batch statistics are on. The head's rate is ten times the body's.
PICTURE_RECIPES = ((1e-3, False), (3e-4, False), (3e-4, True))
TEXT_RECIPES = ((1e-4, True), (5e-5, True), (2e-4, True))


def digits(name, settings):
    """scikit-learn's handwritten digits, as PNG files in a folder for each."""
    import onnx
    import torch
    import transformers
    from PIL import Image
    from sklearn.datasets import load_digits

    data = load_digits()
    order = np.random.default_rng(0).permutation(len(data.target))
    pictures = [Image.fromarray((each * 255 / 16).astype(np.uint8)) for each in data.images[order]]
    labels, count, tested = data.target[order], 500, slice(500, 1300)

    margin = (round(SIDE / 0.875) - SIDE) // 2
    resized = np.stack([each.resize((round(SIDE / 0.875),) * 2, Image.Resampling.BILINEAR) for each in pictures])
    grey = torch.from_numpy(resized[:, None, margin : margin + SIDE, margin : margin + SIDE] / np.float32(255))
    mean, deviation = (torch.tensor(each)[:, None, None] for each in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))

    def new_network():
        body, head = transformers.AutoModel.from_pretrained("microsoft/resnet-50"), torch.nn.Linear(2048, 10)
        return body, head, lambda rows: head(body((grey[rows] - mean) / deviation).pooler_output.flatten(1))

    with tempfile.TemporaryDirectory() as folder:
        model = onnx.load(models.path_of("resnet50"))
        del model.graph.value_info[:]
        for size in model.graph.input[0].type.tensor_type.shape.dim[2:]:
            size.dim_value = SIDE
        onnx.save(model, Path(folder, "resnet50.onnx"))
        for index in range(tested.stop):
            place = Path(folder, "pictures", str(labels[index])) if index < count else Path(folder, "test")
            place.mkdir(parents=True, exist_ok=True)
            pictures[index].save(place / f"{index:04}.png")
        ours = _command(folder, ["resnet50.onnx", "pictures", "--epochs", "2"], "test", labels[tested], settings)
    return _row(name, ours, partial(_pytorch, new_network, labels, count, tested), PICTURE_RECIPES, settings)


def docstrings(name, settings):
    """Which package of Python's standard library a docstring's first paragraph is from."""
    import huggingface_hub
    import torch
    import transformers

    examples = sorted({text: package for package in PACKAGES for text in _summaries(package)}.items())
    examples = [examples[index] for index in np.random.default_rng(0).permutation(len(examples))]
    texts, labels = [text for text, _ in examples], np.array([PACKAGES.index(package) for _, package in examples])
    count, tested = 600, slice(600, len(examples))
    repository = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)

    def new_network():
        body, head = transformers.AutoModel.from_pretrained(repository), torch.nn.Linear(384, len(PACKAGES))

        def scores(rows):
            tokens = tokenizer([texts[row] for row in rows], padding=True, return_tensors="pt")
            mask = tokens["attention_mask"][..., None]
            return head((body(**tokens)[0] * mask).sum(1) / mask.sum(1))

        return body, head, scores

    huggingface_hub.hf_hub_download(models.DOWNLOADS["minilm"][0], "tokenizer.json")
    with tempfile.TemporaryDirectory() as folder:
        for file, rows in (("texts.csv", examples[:count]), ("test.csv", examples[tested])):
            with open(Path(folder, file), "w", encoding="utf-8", newline="") as stream:
                csv.writer(stream).writerows([("text", "label"), *rows])
        arguments = [str(Path(models.path_of("minilm")).parents[1]), "texts.csv", "--target", "label"]
        ours = _command(folder, arguments, "test.csv", np.array(PACKAGES)[labels[tested]], settings)
    return _row(name, ours, partial(_pytorch, new_network, labels, count, tested), TEXT_RECIPES, settings)


def _summaries(package):
    for path in Path(sysconfig.get_path("stdlib"), package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())) if "test" not in path.parts[-3:-1] else ():
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                words = (ast.get_docstring(node) or "").split("\n\n")[0].split()
                if 3 < len(words) <= 20:
                    yield " ".join(words)


def _command(folder, arguments, test, expected, settings):
    """The seconds that the whole command takes, its model's accuracy, and its number of epochs."""

    def sardonyx(*words):
        command = [sys.executable, "-m", "sardonyx", *words, "--threads", str(settings.threads)]
        return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout

    start = time.perf_counter()
    report = sardonyx("train", *arguments, "--new-head", "-o", "out.onnx")
    seconds = time.perf_counter() - start
    sardonyx("run", "out.onnx", "-i", test, "--save", "out.csv")
    with open(Path(folder, "out.csv"), encoding="utf-8") as file:
        predictions = [row["prediction"] for row in csv.DictReader(file)]
    epochs = int(re.search(r"kept epoch \d+ of (\d+)", report)[1])
    return seconds, np.mean(np.array(predictions) == expected.astype(str)), epochs


def _pytorch(new_network, labels, count, tested, rate, is_training_mode, epochs):
    """Seconds and accuracy of the usual recipe: AdamW, with a warm-up and a linear decay."""
    import torch
    import transformers

    start = time.perf_counter()
    torch.manual_seed(0)
    body, head, scores = new_network()
    body.train(is_training_mode)
    groups = [{"params": body.parameters(), "lr": rate}, {"params": head.parameters(), "lr": 10 * rate}]
    optimizer, steps = torch.optim.AdamW(groups, fused=True), epochs * (count // BATCH)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    for _ in range(epochs):
        for rows in torch.randperm(count).tensor_split(count // BATCH):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(scores(rows), torch.from_numpy(labels)[rows]).backward()
            optimizer.step()
            schedule.step()
    seconds = time.perf_counter() - start
    body.eval()
    with torch.no_grad():
        predictions = torch.cat([scores(rows).argmax(1) for rows in torch.arange(tested.start, tested.stop).split(32)])
    return seconds, np.mean(predictions.numpy() == labels[tested])


def _row(name, ours, pytorch, recipes, settings):
    import torch

    torch.set_num_threads(settings.threads)
    seconds, accuracy, epochs = ours
    runs = {recipe: pytorch(*recipe, epochs) for recipe in recipes[: 1 if settings.quick else None]}
    best_seconds, best = max(runs.values(), key=lambda run: run[1])
    notes = {
        "accuracy": f"{accuracy:.1%}",
        "PyTorch's": ", ".join(
            f"{each:.1%} ({rate:.0e}, {'train' if mode else 'eval'})" for (rate, mode), (_, each) in runs.items()
        ),
        "points ahead": f"{100 * (accuracy - best):+.1f}",
    }
    return [Row(name, {OURS: seconds, "PyTorch": best_seconds}, notes=notes)]


SUITES = {
    "tuning-pictures": ("Fine-tuning on pictures: the command, and one run in PyTorch", {"resnet50-digits": digits}),
    "tuning-text": ("Fine-tuning on text: the command, and one run in PyTorch", {"minilm-docstrings": docstrings}),
}
