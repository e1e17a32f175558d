import numpy as np
import onnx
import pytest

import sardonyx as sx
from sardonyx.formats.load import load
from sardonyx.shapes.random_inputs import random_feeds
from tests.support import hub
from tests.support.models import parse

TABLE = "<float[7] table = {0, 1, 2, 3, 4, 5, 6}, int64[1] flat = {-1}, int64 two = {2}, int64 five = {5}>"


@pytest.mark.parametrize(
    ("nodes", "length"),
    [
        ("y = Gather(table, ids)", 7),
        ("a = Reshape(ids, flat) b = Cast<to = 6>(a) y = Gather(table, b)", 7),
        ("a = Add(two, ids) y = Gather(table, a)", 5),
        ("a = Gather(table, ids) v = Constant<value_floats = [0.0, 1.0]>() y = OneHot(ids, five, v)", 5),
        (
            "y = If(c) <then_branch = t () => (r) { r = Gather(table, ids) },"
            " else_branch = e () => (s) { s = Neg(table) }>",
            7,
        ),
    ],
)
def test_indices_fill_the_table_that_they_index(nodes, length):
    model = load(parse(f"(int64[500] ids, bool c) => (y) {TABLE} {{ {nodes} }}"))
    assert set(random_feeds(model)["ids"]) == set(range(length))


def test_indices_are_followed_into_functions():
    model = parse(f"(int64[500] ids) => (y) {TABLE} {{ y = local.Embed(table, ids) }}")
    header = '<domain: "local", opset_import: ["" : 20]>'
    model.functions.append(onnx.parser.parse_function(f"{header} Embed (t, i) => (r) {{ r = Gather(t, i) }}"))
    assert set(random_feeds(load(model))["ids"]) == set(range(7))


def test_masks_positions_and_sums_of_sizes():
    model = load(
        parse('(int64[batch, new] position_ids, float[batch, past] cache, int64[batch, "past + new"] mask) => () {}')
    )
    feeds = random_feeds(model, {"batch": 9, "past": 3}, given={"position_ids": np.zeros((9, 4), np.int64)})
    mask = feeds["mask"]
    assert mask.shape == (9, 7)
    assert mask[0].all() and mask[:, 0].all() and not mask.all()
    assert (np.diff(mask) <= 0).all()
    assert random_feeds(model, {"new": 3})["position_ids"].tolist() == [[0, 1, 2]]


def test_seeds_and_whole_shapes():
    model = load(parse("(float[?, ?] x) => () {}"))
    first, again, other = (random_feeds(model, {"x": (2, 3)}, seed)["x"] for seed in (1, 1, 2))
    assert first.shape == (2, 3)
    assert (first == again).all() and (first != other).all()


def test_sizes_that_contradict_each_other():
    with pytest.raises(sx.Error, match="N is 2, but input 'x' makes it 3"):
        random_feeds(load(parse("(float[N] x) => () {}")), {"N": 2, "x": (3,)})


@pytest.mark.hub
def test_minilm():
    feeds = random_feeds(load(hub.minilm()), {"batch_size": 8})
    assert 20_000 < feeds["input_ids"].max() < 30_522
    assert set(feeds["token_type_ids"].flat) == {0, 1}


@pytest.mark.parametrize("name", ["x", "use_cache_branch", "mask", "position_ids", "lengths", "scale"])
@pytest.mark.parametrize("element", ["bool", "float", "bfloat16", "complex64", "int64", "uint8", "int4", "string"])
def test_every_input_has_its_declared_type_and_shape(element, name):
    for shape in [(), (1,), (0,), (2, 1), (2, 0), (0, 3), (1, 2, 3)]:
        model = load(parse(f"({element}{list(shape) if shape else ''} {name}) => () {{}}"))
        value = random_feeds(model)[name]
        assert (value.dtype, value.shape) == (model.graph.types[name].dtype, shape)


@pytest.mark.parametrize(
    ("spelling", "sizes", "expected"),
    [
        ("2*n", {}, (16, 32)),
        ("n - 1", {"n": 5}, (5, 4)),
        ("floor(n/2) + 1", {"n": 9}, (9, 5)),
        ("(n//4)", {}, (16, 4)),
        ("2*n + 1", {"b": (1, 7)}, (3, 7)),
        ("past + n", {"b": (1, 7)}, (7, 7)),
        ("past + n", {"a": (1, 2), "b": (1, 7)}, (2, 7)),
        ("batch-size", {}, (16, 1)),
        ("no arithmetic", {"n": 5}, (5, 16)),
    ],
)
def test_sizes_that_are_written_as_arithmetic(spelling, sizes, expected):
    feeds = random_feeds(load(parse(f'(float[1, n] a, float[1, "{spelling}"] b) => () {{}}')), sizes)
    assert (feeds["a"].shape[1], feeds["b"].shape[1]) == expected
