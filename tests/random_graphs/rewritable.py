"""Steps that give the graph rewrites something to match, or something that nearly matches."""

import operator

import numpy as np
import onnx

from tests.random_graphs.control import alike, fill_body
from tests.random_graphs.draft import LOCAL_DOMAIN, OPSETS, constant_node, derive, names_read, subgraphs, walk
from tests.random_graphs.layers import convolve, image
from tests.random_graphs.movement import permute

#: Changing these changes a node's values, and neither its shape nor its validity.
FLAGS = ("exclusive", "reverse", "upper", "select_last_index", "count_include_pad")


def identity(g):
    g.add("Identity", [g.operand()])


def duplicate(g):
    """A copy of a node. Some differ in the order of the operands or in one attribute, and must not be merged."""
    known = {each.name: each for each in g.tensors}
    node = g.pick([each for each in g.scope.nodes if all(name in known for name in each.output)][-3:])
    twin, results = onnx.NodeProto(), [g.variable(known[name].dtype, known[name].shape) for name in node.output]
    twin.CopyFrom(node)
    twin.output[:] = [each.name for each in results]
    if g.chance(0.4):
        if node.op_type in ("Sub", "Less", "Greater", "Concat"):
            twin.input.reverse()
        for attribute in twin.attribute:
            if attribute.name == "alpha":
                attribute.f /= 2
            elif attribute.name in FLAGS:
                attribute.i = 1 - attribute.i
    g.scope.nodes.append(twin)
    g.offer(*results)


def transpose_pair(g):
    x = g.operand(least_rank=2)
    first = g.random.permutation(x.rank)
    second = np.argsort(first) if g.chance(0.5) else g.random.permutation(x.rank)
    permute(g, permute(g, x, first.tolist()), second.tolist())


def one_row(g):
    """What computes the other rows is dead, unless something else reads them."""
    x = g.operand(least_rank=2)
    axis = g.between(0, x.rank - 2)
    g.add("Gather", [x, g.ints(g.pick((0, -1)))], [*x.shape[:axis], *x.shape[axis + 1 :]], axis=axis)


def padded_convolution(g):
    """Only zeros around the image may become the convolution's own padding."""
    x = image(g)
    amounts = [(0, g.pick((0, 0, 0, 0, 1))), (0, g.pick((0, 0, 0, 0, 1)))]
    amounts += [(g.pick((0, 1, 1, 2)), g.pick((0, 1, 1, 2, -1))) for _ in x.shape[2:]]
    shape = [derive(operator.add, dim, sum(pair)) for dim, pair in zip(x.shape, amounts, strict=True)]
    value = g.constant(g.pick((0, 1)), x.dtype) if g.chance(0.2) else None
    mode = "edge" if value is None and min(map(min, amounts)) >= 0 and g.chance(0.15) else "constant"
    written = g.ints([pair[side] for side in (0, 1) for pair in amounts])
    convolve(g, g.add("Pad", [x, written, value], shape, mode=mode))


def function(g):
    """Random steps in a local function, which takes what they read from outside. It may be called twice."""
    with g.nested() as body:
        fill_body(g)
    nodes, outputs = [*map(constant_node, body.constants), *body.nodes], body.unread()
    graphs = [graph for node in walk(nodes) for graph in subgraphs(node)]
    own = {name for node in walk(nodes) for name in node.output}
    own.update(each.name for graph in graphs for each in (*graph.input, *graph.initializer))
    parameters, name = sorted(names_read(nodes) - own), g.name("function")
    given = _linked(g, body.nodes)
    g.functions.append(
        onnx.helper.make_function(
            LOCAL_DOMAIN,
            name,
            parameters,
            [each.name for each in outputs],
            nodes,
            OPSETS,
            [each.name for each in given],
        )
    )

    def call(arguments):
        results = [g.variable(each.dtype, each.shape) for each in outputs]
        node = onnx.helper.make_node(name, arguments, [each.name for each in results], domain=LOCAL_DOMAIN)
        node.attribute.extend(given)
        g.scope.nodes.append(node)
        g.offer(*results)

    call(parameters)
    if g.chance(0.4):
        floats = {each.name: each for each in g.tensors if each.dtype.kind == "f"}
        call([alike(floats[each], g.tensors)[-1].name if each in floats else each for each in parameters])


def _linked(g, nodes):
    """Makes some of the nodes' attributes refer to the function's. The result is what a call must give for those."""
    given = []
    for attribute in (each for node in nodes for each in node.attribute):
        if not attribute.HasField("g") and g.chance(0.3):
            given.append(value := onnx.AttributeProto())
            value.CopyFrom(attribute)
            value.name = g.name("attribute")
            attribute.CopyFrom(onnx.AttributeProto(name=attribute.name, type=value.type, ref_attr_name=value.name))
    return given


#: Each step with its weight.
STEPS = {identity: 2, duplicate: 5, transpose_pair: 2, one_row: 4, padded_convolution: 2, function: 4}
