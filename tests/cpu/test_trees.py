"""The tree kernel on random forests with every kind of node, against the reference, which it must equal exactly."""

from dataclasses import replace

import numpy as np
import pytest
from onnx import helper, numpy_helper

import sardonyx as sx
from sardonyx.backends.cpu import jit
from sardonyx.backends.cpu.routines.forest import ForestTask
from sardonyx.backends.cpu.target import host_target
from sardonyx.formats.load import load
from sardonyx.ops.registry import Registry
from sardonyx.shapes.costs import count_operations
from sardonyx.transforms.inference import Inference
from tests.cpu.plans import compiled, kinds
from tests.cpu.stand_ins import recorded_kernels
from tests.cpu.test_targets import FOREIGN
from tests.support.matching import assert_same

FEATURES = 4
#: Thresholds and features both come from these, so that many rows lie on a threshold, or just beside one.
SPECIAL = [np.nan, np.inf, -np.inf, -0.0, 1e-45, -1e-45, 1 + 2**-23, 1 - 2**-24, 1 + 2**-52]
VALUES = np.array([*SPECIAL, *SPECIAL, *range(-3, 70)])


def model_of(op_type, dtype, outputs=("y",), **attributes):
    node = helper.make_node(op_type, ["x"], outputs, domain="ai.onnx.ml", **attributes)
    x = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), ["n", FEATURES])
    graph = helper.make_graph([node], "trees", [x], [helper.make_empty_tensor_value_info(name) for name in outputs])
    opsets = [helper.make_opsetid("ai.onnx.ml", 5 if op_type == "TreeEnsemble" else 3), helper.make_opsetid("", 21)]
    return helper.make_model(graph, opset_imports=opsets)


def random_ensemble(seed, dtype, modes=range(7), sizes=(1, 3, 20, 450, 9), **attributes):
    """A TreeEnsemble with chains of equalities, sets of up to 60 values and, for odd seeds, nodes in any order."""
    random = np.random.default_rng(seed)
    nodes, leaves = [], []

    def grow(size):
        """Adds a tree of `size` inner nodes or more. Gives its root's number, and whether that is a leaf."""
        if not size:
            leaves.append(len(leaves))
            return leaves[-1], 1
        nodes.append(node := {"mode": random.choice(modes), "feature": random.integers(FEATURES)})
        number, part = len(nodes) - 1, random.integers(size)
        node["true"], node["false"] = grow(part), grow(size - 1 - part)
        while node["mode"] == 4 and random.random() < 0.6:
            nodes.append(dict(node))
            node["false"], node = (len(nodes) - 1, 0), nodes[-1]
        return number, 0

    roots = [grow(size)[0] for size in sizes * 2]
    order = random.permutation(len(nodes)) if seed % 2 else np.arange(len(nodes))
    position, nodes = np.argsort(order), [nodes[index] for index in order]
    sets = [[*random.choice(VALUES[~np.isnan(VALUES)], random.integers(60)), np.nan] for n in nodes if n["mode"] == 6]

    def tensor(data, of=dtype):
        return numpy_helper.from_array(np.array(data).astype(of))

    for side in ("true", "false"):
        attributes[f"nodes_{side}nodeids"] = [n[side][0] if n[side][1] else position[n[side][0]] for n in nodes]
        attributes[f"nodes_{side}leafs"] = [n[side][1] for n in nodes]
    return model_of(
        "TreeEnsemble",
        dtype,
        n_targets=5,
        tree_roots=position[roots].tolist(),
        nodes_featureids=[n["feature"] for n in nodes],
        nodes_modes=tensor([n["mode"] for n in nodes], np.uint8),
        nodes_splits=tensor(random.choice(VALUES, len(nodes))),
        nodes_missing_value_tracks_true=random.integers(2, size=len(nodes)).tolist(),
        membership_values=tensor(np.concatenate(sets)) if sets else None,
        leaf_targetids=random.integers(4, size=len(leaves)).tolist(),
        leaf_weights=tensor(random.normal(size=len(leaves))),
        **attributes,
    )


def rows(count, dtype):
    return {"x": np.random.default_rng(count).choice(VALUES, (count, FEATURES)).astype(dtype)}


def assert_as_reference(model, dtype, counts=(1, 3, 211), tolerance=0, **options):
    evaluator, reference = compiled(model, **options), sx.Evaluator(model, "reference")
    for count in counts:
        feeds = rows(count, dtype)
        assert "trees" in kinds(evaluator, feeds)
        assert_same(evaluator.run(None, feeds), reference.run(None, feeds), tolerance, tolerance)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("modes", [range(7), range(4), [4], [0, 5, 6]], ids=["all", "ordered", "chains", "sets"])
@pytest.mark.parametrize("seed", range(4))
def test_random_forests(seed, modes, dtype):
    assert_as_reference(random_ensemble(seed, dtype, modes), dtype)


@pytest.mark.parametrize("aggregate", [0, 2, 3])
def test_aggregates(aggregate):
    assert_as_reference(random_ensemble(0, np.float32, aggregate_function=aggregate), np.float32)


@pytest.mark.parametrize("transform", [1, 2, 3, 4])
def test_transforms(transform):
    model = random_ensemble(2, np.float64, sizes=(2, 5), aggregate_function=0, post_transform=transform)
    assert_as_reference(model, np.float64, counts=[9], tolerance=1e-12)


def test_float16():
    if not host_target().converts_float16:
        pytest.skip("this processor cannot convert float16")
    assert_as_reference(random_ensemble(0, np.float16), np.float16)


def test_threads_share_the_rows():
    assert_as_reference(random_ensemble(0, np.float32), np.float32, counts=[2111], threads=3, cores=3)


@pytest.mark.parametrize("target", FOREIGN.values(), ids=FOREIGN)
def test_other_processors(target, monkeypatch):
    kernels, shaped = recorded_kernels(monkeypatch), replace(host_target(), vector_bytes=target.vector_bytes)
    assert_as_reference(random_ensemble(0, np.float32), np.float32, target=shaped, cache=False)
    tasks = [each for each in kernels if isinstance(each, ForestTask)]
    assert sorted(each.panel for each in tasks) == [1, 4 * target.lanes]
    assert all(jit.compile_kernel(each, target).startswith(b"\x7fELF") for each in tasks)


def test_the_kernel_does_not_depend_on_the_trees(monkeypatch):
    kernels = recorded_kernels(monkeypatch)
    for sizes in ((3,), (7, 300) * 5):
        compiled(random_ensemble(0, np.float32, range(4), sizes), cache=False).run(None, rows(1, np.float32))
    assert sum(isinstance(each, ForestTask) for each in kernels) == 1


#: Two trees, of which the second is only a leaf. The first leaf votes for targets far apart, and the second for none.
STUMP = {
    "n_targets": 9,
    "nodes_treeids": [7, 7, 7, -2],
    "nodes_nodeids": [30, 10, 20, 5],
    "nodes_modes": ["LEAF", "BRANCH_LT", "LEAF", "LEAF"],
    "nodes_featureids": [0, 3, 0, 0],
    "nodes_values": [0.0, 2.0, 0.0, 0.0],
    "nodes_truenodeids": [0, 30, 0, 0],
    "nodes_falsenodeids": [0, 20, 0, 0],
    "target_treeids": [7, 7, -2],
    "target_nodeids": [30, 30, 5],
    "target_ids": [8, 2, 8],
    "target_weights": [1.0, -2.0, 4.0],
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64])
@pytest.mark.parametrize(("aggregate", "last"), [("SUM", 5), ("MIN", 1)])
def test_any_ids_in_any_order(aggregate, last, dtype):
    model = model_of("TreeEnsembleRegressor", dtype, aggregate_function=aggregate, **STUMP)
    (scores,) = compiled(model).run(None, {"x": np.array([[0, 0, 0, 1], [0, 0, 0, 2]], dtype)})
    assert scores.tolist() == [[0, 0, -2, 0, 0, 0, 0, 0, last], [0, 0, 0, 0, 0, 0, 0, 0, 4]]


@pytest.mark.parametrize("count", [1, 100])
def test_a_forest_of_leaves(count):
    model = model_of("TreeEnsembleRegressor", np.float32, **STUMP | {"nodes_modes": ["LEAF"] * 4})
    assert compiled(model).run(None, rows(count, np.float32))[0].tolist() == [[0, 0, -2, 0, 0, 0, 0, 0, 5]] * count


def malformed_ensemble(name, value):
    model = random_ensemble(0, np.float32, [0], (3,))
    next(each for each in model.graph.node[0].attribute if each.name == name).ints[:] = [value] * 6
    return model


def malformed_stump(**changes):
    return model_of("TreeEnsembleRegressor", np.float32, **STUMP | changes)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (malformed_stump(nodes_truenodeids=[0, 10, 0, 0]), "a tree has a cycle"),
        (malformed_stump(nodes_modes=["BRANCH_LT"] * 2 + ["LEAF"] * 2, nodes_truenodeids=[30, 30, 0, 0]), "no node 0"),
        (malformed_stump(nodes_falsenodeids=[0, 5, 0, 0]), "tree 7 has no node 5"),
        (malformed_stump(nodes_falsenodeids=[0, -(2**63), 0, 0]), "tree 7 has no node -9"),
        (malformed_stump(target_treeids=[7, 7, 3]), "tree 3 has no node 5"),
        (malformed_stump(nodes_featureids=[0, 4, 0, 0]), "features 0 to 4, but a row has 4"),
        (malformed_stump(nodes_featureids=[0, -1, 0, 0]), "features -1 to"),
        (malformed_stump(nodes_featureids=[0, 2**62, 0, 0]), "but a row has 4"),
        (malformed_stump(target_ids=[8, 9, 8]), "target 9 is out of range"),
        (malformed_stump(target_ids=[8, -1, 8]), "target -1 is out of range"),
        (malformed_stump(nodes_values=[0.0]), "must have one length"),
        (malformed_stump(nodes_modes=["LEAF", "BRANCH", "LEAF", "LEAF"]), "'BRANCH' is not a mode"),
        (malformed_stump(base_values_as_tensor=numpy_helper.from_array(np.array(["a"], object))), "must hold numbers"),
        (malformed_ensemble("tree_roots", 6), "node 6 is out of range"),
        (malformed_ensemble("tree_roots", -1), "node -1 is out of range"),
        (malformed_ensemble("nodes_truenodeids", -1), "-1 is out of range"),
        (malformed_ensemble("nodes_truenodeids", 8), "8 is out of range"),
        (malformed_ensemble("nodes_trueleafs", 0), "a tree has a cycle|out of range"),
    ],
)
def test_a_malformed_forest_reaches_no_kernel(model, message, monkeypatch):
    kernels = recorded_kernels(monkeypatch)
    with pytest.raises(sx.Error, match=message):
        sx.Evaluator(model).run(None, rows(2, np.float32))
    assert not any(isinstance(each, ForestTask) for each in kernels)


def test_the_work_of_trees_is_reported_as_unknown():
    model = model_of("TreeEnsembleRegressor", np.float32, **STUMP)
    graph, inference = load(model).graph, Inference(Registry())
    assert count_operations(graph.nodes[0], inference.graph(graph), inference) is None


def test_the_cache_tells_long_lists_apart():
    """The second model differs in one target only, and must not get the first one's tables."""
    model = random_ensemble(0, np.float32, range(4), (450,))
    targets = next(each for each in model.graph.node[0].attribute if each.name == "leaf_targetids").ints
    for last in (0, 4):
        targets[:] = [0] * 100 + [last] * (len(targets) - 100)
        assert_as_reference(model, np.float32, counts=[211])
