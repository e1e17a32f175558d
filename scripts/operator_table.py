"""Writes docs/operators.md from the registry: `python -m scripts.operator_table`."""

from collections import defaultdict
from pathlib import Path

import onnx

from sardonyx.ops.elementwise.family import Elementwise, Unary
from sardonyx.ops.operator import Operator
from sardonyx.ops.registry import built_ins, early_forms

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

`cpu` compiles bool, 8 to 64-bit integers, float16, float32 and float64, and leaves some attribute values to NumPy.
`Evaluator.explain` tells what happens to each node of a model.
"""


def overrides(definition, rule, base=Operator):
    return getattr(definition, rule) is not getattr(base, rule)


def is_split(definition):
    """A deprecated operator has nothing but its upgrade."""
    is_deprecated = overrides(definition, "upgrade") and not overrides(definition, "reference")
    return is_deprecated or overrides(definition, "decompose")


def compiled(definition, schemas):
    if any(
        attribute.type.name == "GRAPH" and attribute.required
        for each in schemas
        for attribute in each.attributes.values()
    ):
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
    lines, current = [INTRODUCTION.rstrip()], None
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
        lines.append(f"| {name} | {versions} | {compiled(definition, own)} | {gradient(definition)} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
