"""The public names and signatures are those in public_surface.txt.

After a change that is meant: python -m tests.release.test_public_surface
"""

import importlib
import inspect
from functools import cached_property
from pathlib import Path

PINNED = Path(__file__).with_name("public_surface.txt")
MODULES = ("", ".optim", ".scalar", ".testing", ".compat.reference", ".compat.shape_inference")
#: These classes also serve the engine itself. Only the members that the manual offers are promised.
PROMISED = {
    "Builder": {"cast", "constant", "like", "multi", "op", "shape"},
    "Limits": {"__init__"},
    "Map": {"of"},
    "Operator": {"decompose", "gradient", "infer", "is_random", "lower", "reference", "unknown", "validate"},
    "Optimizer": {"__init__"},
    "Scalar": {"astype", "equals"},
    "TensorType": {"__init__", "dims", "rank"},
    "Value": {"dims", "dtype", "rank"},
    "Backward": {"grad", "output"},
}


def signature(function):
    """Names, kinds and defaults, which are what a caller depends on."""
    whole = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for each in whole.parameters.values() if each.name != "self"]
    return str(inspect.Signature(parameters))


def members(definition):
    """Those that Sardonyx defines, without those of a base such as `unittest.TestCase`."""
    own = [base for base in reversed(definition.__mro__) if base.__module__.startswith("sardonyx")]
    found = {name: member for base in own for name, member in vars(base).items()}
    promised = next((PROMISED[base.__name__] for base in own if base.__name__ in PROMISED), found)
    return {name: found[name] for name in promised}


def describe(name, value):
    if not inspect.isclass(value):
        yield name + signature(value) if inspect.isfunction(value) else name
        return
    own = members(value)
    yield name + signature(own["__init__"]) if "__init__" in own else name
    for attribute, member in sorted(own.items()):
        if not attribute.startswith("_"):
            if isinstance(member, property | cached_property):
                yield f"{name}.{attribute}"
            elif inspect.isroutine(member) and not inspect.ismemberdescriptor(member):
                yield f"{name}.{attribute}{signature(getattr(value, attribute))}"


def surface():
    modules = [importlib.import_module(f"sardonyx{suffix}") for suffix in MODULES]
    values = {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}
    return [line for name, value in values.items() for line in describe(name, value)]


def test_the_public_surface_is_as_pinned():
    assert surface() == PINNED.read_text().splitlines()


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n")
