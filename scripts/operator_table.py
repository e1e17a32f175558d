"""Writes docs/operators.md from the registry: `python -m scripts.operator_table`."""

import json
from collections import defaultdict
from pathlib import Path

import onnx

from sardonyx.ops.elementwise.family import Elementwise, Unary
from sardonyx.ops.operator import Operator
from sardonyx.ops.registry import INDEX, built_ins, early_forms

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"

INTRODUCTION = f"""# Operators

Every operator here runs on both devices and has a shape rule. `python -m scripts.operator_table` writes this page from
the registry, with the versions that onnx {onnx.__version__} defines, and version 1 of the retired and early
operators that ONNX Runtime keeps.

| column | entry | meaning |
|---|---|---|
| compiled | yes | `cpu` generates code for it |
| | by parts | it is split into other operators, and `cpu` compiles those that it can |
| | body | it runs in Python, and the device runs its subgraphs |
| | no | it runs on NumPy, unless its result is known before the run |
| gradient | yes | it has a rule of its own |
| | by parts | it is split into other operators, whose rules apply |
| | zero | it is constant between jumps, or its inputs are discrete |
| | no | asking for a gradient through it is an error |

## What runs on NumPy

A node whose inputs are all constants is evaluated once, at compile time. `Evaluator.explain` tells what happens to each
node of a model, and `fallback=False` refuses a model that would leave any to NumPy. On `cpu`, a node of any operator
runs there if:

- it has strings, complex numbers, sequences, maps or optionals;
- it makes elements out of an empty input, as a MatMul with K = 0 does;
- data decide its output's shape through axes, scales, steps, or the size of a window, a transform or a one-hot vector.
  Sizes and bounds, as those of Reshape, Slice or TopK, may come from data;
- it is a matrix product or a convolution in float64 with four million or more multiply-adds, which BLAS does faster.

Besides, these operators do, and are marked * below. A test holds this list to the standard's node cases and to
Sardonyx's own samples.
"""

#: Operators, the nodes of them that are not compiled, and the reason.
ON_NUMPY = [
    (
        "Bernoulli RandomNormal RandomNormalLike RandomUniform RandomUniformLike",
        "without a `seed`, or of a shape that is symbolic or has over 16M elements; so too Dropout in training",
        "the numbers come from NumPy's generators, so that both devices draw the same",
    ),
    ("Multinomial", "all", "likewise"),
    ("BitCast", "to or from float16 and bfloat16", "the compiler takes those as float32, which has other bits"),
    ("GroupedMatMul", "all", "the data decide which rows each GEMM has"),
    ("DequantizePacked", "all", "it decodes weights, which are constants in a model"),
    ("MelWeightMatrix", "all", "it makes weights, from what are constants in a model"),
    ("Pad", "if cropping leaves nothing of the input", "no loop is left to write"),
    (
        "Loop",
        "if its values change shape from one iteration to the next, or a node of its body runs on NumPy",
        "Python then runs the iterations, and the body is compiled by itself",
    ),
    ("TfIdfVectorizer", "all", "it serves text, which is Python objects"),
]


def operators_on_numpy():
    return {name for names, _, _ in ON_NUMPY for name in names.split()}


def overrides(definition, rule, base=Operator):
    return getattr(definition, rule) is not getattr(base, rule)


def is_split(definition):
    """A deprecated operator has nothing but its upgrade."""
    is_deprecated = overrides(definition, "upgrade") and not overrides(definition, "reference")
    return is_deprecated or overrides(definition, "decompose")


def compiled(definition):
    if definition.op_type in ("If", "Loop", "Scan"):  # The planner makes native control flow of them.
        return "yes"
    if definition.op_type == "SequenceMap":
        return "body"
    lacks_formula = not overrides(definition, "lower", Elementwise) and definition.formula is None
    if overrides(definition, "lower") and not lacks_formula:
        return "yes"
    return "by parts" if is_split(definition) else "no"


def gradient(definition):
    if definition.gradient.__annotations__["return"] == "None":
        return "zero"
    lacks_derivative = not overrides(definition, "gradient", Unary) and not overrides(definition, "derivative", Unary)
    if overrides(definition, "gradient") and not lacks_derivative:
        return "yes"
    return "by parts" if is_split(definition) else "no"


def page():
    schemas = defaultdict(list)
    for schema in onnx.defs.get_all_schemas_with_history():
        schemas[schema.domain, schema.name].append(schema)
    lines, current = [INTRODUCTION, "| operators | nodes | why |", "|---|---|---|"], None
    lines += [f"| {', '.join(names.split())} | {nodes} | {reason} |" for names, nodes, reason in ON_NUMPY]
    for (domain, name), definition in sorted(built_ins().items()):
        if domain != current:
            current = domain
            lines += [
                "",
                f"## {domain or 'ai.onnx'}",
                "",
                "| operator | versions | compiled | gradient |",
                "|---|---|---|---|",
            ]
        own = schemas[domain, name]
        early = [1] if not own or (domain, name) in early_forms() else []
        versions = ", ".join(map(str, early + sorted(each.since_version for each in own)))
        mark = " *" * (name in operators_on_numpy())
        lines.append(f"| {name} | {versions} | {compiled(definition)}{mark} | {gradient(definition)} |")
    return "\n".join(lines) + "\n"


def index():
    """One line for each module. A name outside the standard's main domain follows its domain and a colon."""
    modules = defaultdict(list)
    for (domain, name), definition in sorted(built_ins().items()):
        modules[definition.__module__.removeprefix("sardonyx.ops.")].append(f"{domain}:{name}".removeprefix(":"))
    return "{\n" + ",\n".join(f'  "{module}": {json.dumps(modules[module])}' for module in sorted(modules)) + "\n}\n"


if __name__ == "__main__":
    INDEX.write_text(index(), encoding="utf-8")
    PAGE.write_text(page(), encoding="utf-8")
