"""`sx.infer_shapes`."""

import itertools

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import sardonyx as sx
from sardonyx.errors import InputError, ModelError, ShapeError
from sardonyx.ir.types import UNKNOWN, TensorType
from tests.support.annotations import assert_holds, evaluate, shapes
from tests.support.models import parse


def infer(graph, input_shapes=None):
    return shapes(sx.infer_shapes(parse(graph), input_shapes).graph)


FLATTEN = """(float[batch, sequence, 8] x, float[batch, past, 8] cache) => (rows, all) {
    all = Concat <axis = 1> (cache, x)
    size = Shape(x)
    minus = Constant <value_ints = [-1]> ()
    two = Constant <value_ints = [2]> ()
    width = Gather(size, two)
    target = Concat <axis = 0> (minus, width)
    rows = Reshape(x, target)
}"""


def test_dimensions_are_expressions_and_the_proto_is_left_alone():
    model = parse(FLATTEN)
    before = model.SerializeToString()
    inferred = sx.infer_shapes(model)
    found = shapes(inferred.graph)
    assert (found["rows"], found["all"]) == (["batch*sequence", 8], ["batch", "past + sequence", 8])
    assert model.SerializeToString() == before
    onnx.checker.check_model(inferred, full_check=True)


@pytest.mark.parametrize("name", ["-1", "-2", "?", "??", "None", "none", "*", "_", " ", "unk", "<unknown>", "dynamic"])
def test_axes_with_a_placeholder_for_a_name_are_not_thereby_equal(name):
    model = parse(f'(float["{name}", "{name}"] x) => (float[?, ?] y) {{ y = Transpose(x) }}')
    (y,) = sx.infer_shapes(model).graph.output
    assert [dim.dim_param for dim in y.type.tensor_type.shape.dim] == ["x_dim1", "x_dim0"]


def test_strides_give_floors():
    found = infer("""(float[1, 1, height] x) => (y) { y = MaxPool <kernel_shape = [1], strides = [2]> (x) }""")
    assert [evaluate(found["y"][2], {"height": height}) for height in (1, 2, 7)] == [1, 1, 4]


def test_a_broadcast_is_neither_side_and_is_right_for_all_sizes():
    (text,) = infer("(float[a] x, float[b] y, float[c] z) => (s) { s = Sum(x, y, z) }")["s"]
    for sizes in itertools.chain(*(itertools.product((1, other), repeat=3) for other in (0, 5))):
        assert (evaluate(text, dict(zip("abc", sizes, strict=True))),) == np.broadcast_shapes(*zip(sizes))


def test_expressions_that_double_at_every_node_become_symbols():
    block = "p{0} = Slice(x{0}, two, minus) q{0} = Concat <axis = 0> (p{0}, x{0}) x{1} = Add(q{0}, y)"
    nodes = " ".join(block.format(index, index + 1) for index in range(9))
    model = parse(f"(float[n] x0, float[m] y) => (x9) <int64[1] two = {{2}}, int64[1] minus = {{-3}}> {{ {nodes} }}")
    inferred = sx.infer_shapes(model)
    assert max(len(str(shape)) for shape in shapes(inferred.graph).values()) < 5000
    feeds = {"x0": np.ones(7, np.float32), "y": np.ones(1, np.float32)}
    assert_holds(inferred, feeds | sx.Evaluator(model, "reference").run(None, feeds, intermediate=True))


def test_input_shapes_and_named_sizes_can_be_overridden():
    assert infer(FLATTEN, {"batch": 2, "x": ["batch", 3, 8]})["rows"] == [6, 8]
    assert infer(FLATTEN, {"x": ["batch", None, 8]})["all"] == ["batch", "past + x_dim1", 8]
    for bad in ({"nothing": [1]}, {"nothing": 1}, {"x": 3}, {"x": [-1]}, {"x": "abc"}, {"x": [1.5]}):
        with pytest.raises(InputError):
            infer(FLATTEN, bad)


def test_declared_expressions_are_arithmetic_only_if_their_parts_are_declared():
    graph = '(float[past] x, float["%s"] mask) => (y) { y = Concat <axis = 0> (x, mask) }'
    assert infer(graph % "past + 1")["y"] == ["2*past + 1"]
    assert infer(graph % "past + 1", {"past": 3})["y"] == [7]
    assert infer(graph % "past-length")["y"] == ["past + (past-length)"]


def test_a_data_dependent_size_names_its_node_whatever_was_inferred_before():
    model = parse("(float[unk__0] x) => (y) { places = NonZero(x) y = Concat <axis = 1> (places, places) }")
    model.graph.node[0].name = "/head/find"
    first = sx.infer_shapes(model)
    assert shapes(first.graph)["y"] == [1, "2*head_find__0"]
    assert {each.key: each.value for each in first.metadata_props} == {
        "sardonyx.size.head_find__0": "NonZero node '/head/find'"
    }
    assert sx.infer_shapes(model) == first == sx.infer_shapes(first)


def test_a_fresh_size_is_never_taken_for_one_that_the_model_names():
    found = infer("""(float[unk__0] x, int64[1, unk__0] other) => (y) {
        places = NonZero(x)
        y = Concat <axis = 1> (places, other)
    }""")
    assert found["y"] == [1, "places__0 + unk__0"]


def test_an_unknown_operator_leaves_its_outputs_unknown_and_stale_declarations_go():
    found = infer("""(float[n] x) => (z, size) <float[7] y, float[9] r> {
        y = my.Mystery(x)
        r = Relu(x)
        z = Relu(y)
        size = Size(y)
    }""")
    assert "y" not in found
    assert (found["r"], found["z"], found["size"]) == (["n"], None, [])


def test_a_double_of_unknown_rank_keeps_its_type():
    assert TensorType(np.dtype(np.float64)) != UNKNOWN
    inferred = sx.infer_shapes(parse("(double[] x) => (y) { y = Relu(x) }"))
    assert inferred.graph.output[0].type.tensor_type.elem_type == onnx.TensorProto.DOUBLE


def test_subgraphs_are_annotated_with_types_that_cover_every_iteration():
    model = parse("""(float[n, 2] x, int64 trips) => (grown, stack) {
        grown, stack = Loop <body = body (i, go, state) => (on, next, item) {
            on = Identity(go)
            doubled = Concat <axis = 0> (state, state)
            next = Identity(doubled)
            item = Transpose(x)
        }> (trips, , x)
    }""")
    inferred = sx.infer_shapes(model)
    body = shapes(inferred.graph.node[0].attribute[0].g)
    assert body["item"] == [2, "n"]
    assert body["state"][0] != "n"
    assert body["doubled"] == [f"2*{body['state'][0]}", 2]
    feeds = {"x": np.ones((3, 2), np.float32), "trips": np.array(2)}
    assert_holds(inferred, feeds | sx.Evaluator(model, "reference").run(None, feeds, intermediate=True))


def test_a_scan_that_may_not_run_learns_nothing_about_its_state_from_its_body():
    model = parse("""(float[m] x, float[steps, 3] series) => (last) {
        places = NonZero(x)
        axes = Constant <value_ints = [0]> ()
        flat = Squeeze(places, axes)
        first = Cast <to = 1> (flat)
        last = Scan <num_scan_inputs = 1, body = body (state, row) => (next) { next = Identity(row) }> (first, series)
    }""")
    feeds = {"x": np.ones(5, np.float32), "series": np.ones((0, 3), np.float32)}
    assert_holds(sx.infer_shapes(model), feeds | sx.Evaluator(model, "reference").run(None, feeds, intermediate=True))


def test_functions_are_entered_with_their_linked_attributes():
    text = """(float[a, b] x) => (y) { y = my.Twice <along = 1> (x) }
        <domain: "my", opset_import: ["" : 20]> Twice <along> (x) => (y) { y = %s }"""
    assert infer(text % "Concat <axis: int = @along> (x, x)")["y"] == ["a", "2*b"]
    with pytest.raises(ModelError, match="calls itself"):
        infer(text % "my.Twice(x)")


def test_a_contradiction_says_where_each_dimension_came_from():
    with pytest.raises(ShapeError) as caught:
        infer("""(float[n, 3] x, float[n, 2] y) => (z) {
            active = Relu(x)
            wide = Concat <axis = 1> (y, y)
            same = Relu(wide)
            z = Add(active, same)
        }""")
    for part in (
        "Add node with output 'z'",
        "'active': float32[n, 3], 'same': float32[n, 4]",
        "3 comes from input 'x'",
        "4 comes from Concat node with output 'wide'",
    ):
        assert part in str(caught.value)


def external(name, element, shape):
    tensor = onnx.TensorProto(name=name, data_type=element, dims=shape, data_location=onnx.TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value=f"{name}.bin")
    return tensor


def test_weights_are_never_read_and_small_external_tensors_only_if_they_are_there(tmp_path):
    model = parse("(float[n, 40000] x) => (z) { y = MatMul(x, w) z = Reshape(y, target) }")
    model.graph.initializer.extend([external("w", 1, [40000, 50000]), external("target", 7, [2])])
    found = shapes(sx.infer_shapes(model).graph)
    assert (found["y"], found["z"]) == (["n", 50000], ["z__0", "z__1"])
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    np.array([-1, 1000]).tofile(tmp_path / "target.bin")
    assert shapes(sx.infer_shapes(tmp_path / "model.onnx").graph)["z"] == ["50*n", 1000]


def test_sparse_tensors_are_not_made_dense():
    model = parse("(float[n, 1000000] x) => (y) { y = MatMul(x, w) }")
    values, indices = numpy_helper.from_array(np.ones(1, np.float32), "w"), numpy_helper.from_array(np.array([5]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [10**6, 10**6]))
    assert shapes(sx.infer_shapes(model).graph)["y"] == ["n", 10**6]


def test_items_of_a_sequence_that_differ_share_no_name():
    inferred = sx.infer_shapes(parse("(float[a, 2] x, float[b, 2] y) => (s) { s = SequenceConstruct(x, y) }"))
    rows, columns = inferred.graph.output[0].type.sequence_type.elem_type.tensor_type.shape.dim
    assert (rows.WhichOneof("value"), columns.dim_value) == (None, 2)


@pytest.mark.parametrize(
    "graph",
    [
        "(float[6] x, int64[1, 2] to) => (y) { y = Reshape(x, to) }",
        "(float[1, 1, 2] x, int64[1, 1, 2] i, int64[3] s) => (y) { y = MaxUnpool <kernel_shape = [2, 2]> (x, i, s) }",
    ],
    ids=["Reshape", "MaxUnpool"],
)
def test_nodes_that_onnx_refuses_are_refused(graph):
    with pytest.raises(ShapeError):
        infer(graph)


@pytest.mark.parametrize(
    "body",
    [
        "y = Reshape(x, to)",
        "y = Squeeze(x)",
        "y = If(c) <then_branch = a () => (float[?] p) { p = Reshape(x, to) }, "
        "else_branch = b () => (float[?] q) { q = Identity(x) }>",
        "y = Loop(one, c) <body = b (i, go) => (on, float[?] item) { on = Identity(go) item = Reshape(x, to) }>",
    ],
    ids=["Reshape", "Squeeze", "If", "Loop"],
)
def test_a_declared_rank_is_not_kept_where_none_is_inferred(body):
    model = parse(f"(float[n, 3] x, int64[m] to, bool c) => (float[?] y) <int64 one = {{1}}> {{ {body} }}")
    feeds = {"x": np.ones((4, 3), np.float32), "to": np.array([2, 2, 3]), "c": np.array(True)}
    assert sx.Evaluator(model, "reference").run(None, feeds)[0].ndim > 1
    inferred = sx.infer_shapes(model).graph
    assert shapes(inferred)["y"] is None
    assert inferred.output[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT
    for attribute in inferred.node[0].attribute:
        assert shapes(attribute.g)[attribute.g.output[-1].name] in (None, ["n", 3])


def test_a_declared_shape_is_kept_behind_an_unknown_operator():
    assert infer("(float[n] x) => (int32[n, 2] z) { y = my.Mystery(x) z = Cast <to = 6> (y) }")["z"] == ["n", 2]


@pytest.mark.parametrize(
    "node",
    [
        "Col2Im(columns, long, long)",
        "ConstantOfShape(long)",
        "Expand(x, long)",
        "Pad(x, long)",
        "Reshape(x, long)",
        "Resize(x, , , long)",
        "Tile(x, long)",
        "Unsqueeze(columns, long)",
    ],
)
def test_a_shape_input_of_huge_length_gives_an_unknown_rank(node):
    assert infer(f"(float[] x, float[2, 6, 5] columns, int64[2000000000] long) => (y) {{ y = {node} }}")["y"] is None


def test_a_rank_that_doubles_at_every_node_becomes_unknown():
    nodes = " ".join(f"x{index + 1} = Gather(x{index}, x{index})" for index in range(40))
    assert infer(f"(int64[n, n] x0) => (x40) {{ {nodes} }}")["x40"] is None


def test_small_constants_are_not_evaluated_through_huge_temporaries():
    found = infer("""() => (pooled, hot) <float[1, 1, 1] x = {1}, int64[0] none = {}, int64 depth = {1000000000000},
        float[2] values = {0, 1}> {
        pooled = MaxPool <kernel_shape = [1], pads = [0, 1000000000000], strides = [1000000000000]> (x)
        hot = OneHot(none, depth, values)
    }""")
    assert (found["pooled"], found["hot"]) == ([1, 1, 2], [0, 10**12])


def test_a_size_beyond_int64_is_refused():
    with pytest.raises(ShapeError, match="overflows int64"):
        infer(f"(float[{2**62}] x) => (y) {{ y = Concat <axis = 0> (x, x) }}")


def test_a_product_of_many_padded_axes_stays_factored():
    names, pads = [f"a{axis}" for axis in range(40)], ", ".join(["1"] * 80)
    (_, size) = infer(f"""(float[{", ".join(names)}] x) => (y) <int64[80] pads = {{{pads}}}> {{
        padded = Pad(x, pads)
        y = Flatten <axis = 0> (padded)
    }}""")["y"]
    assert evaluate(size, dict.fromkeys(names, 1)) == 3**40
