"""Layouts that spare loops from transposing. ONNX Runtime judges the results."""

import numpy as np
import pytest

import sardonyx as sx
from tests.cpu.plans import compiled, floats, model_of, optimized_plan, steps
from tests.support.matching import assert_same
from tests.support.models import parse
from tests.support.oracle import onnxruntime_results


def transposing(model, **shapes):
    """The iteration spaces of the loops whose tensors are contiguous along different axes."""

    def innermost(tensor):
        moving = [axis for axis in tensor.memory_order() if tensor.strides[axis] != 0]
        return moving[-1] if len(moving) > 1 and tensor.strides[moving[-1]] == 1 else None

    def transposes(loop):
        tensors = [*(store.tensor for store in loop.stores), *(tensor for _, tensor in loop.loads())]
        return len(set(map(innermost, tensors)) - {None}) > 1

    return [loop.space for loop in optimized_plan(model, **shapes).loop_nests() if transposes(loop)]


def between_convolutions(body, sizes, channels, **constants):
    """The images are channels-last throughout, so the input and the output need no transposing."""
    text = f"""(float[N, {sizes}, 48] x) => (y) {{
      image = Transpose<perm = [0, 3, 1, 2]>(x)  a = Conv(image, first)
      {body}
      last = Conv(b, second)  y = Transpose<perm = [0, 2, 3, 1]>(last)
    }}"""
    return model_of(text, first=floats(channels, 48, 1, 1) / 7, second=floats(32, channels, 1, 1) / 7, **constants)


def assert_as_onnxruntime(model, feeds):
    assert_same(compiled(model).run(None, feeds), onnxruntime_results(model, feeds), 1e-4, 1e-4)


@pytest.mark.parametrize("sizes", ["37, 29", "H, W"])
@pytest.mark.parametrize(("channels", "groups"), [(64, 16), (80, 8), (64, 1), (96, 2)])
def test_group_normalization_as_pytorch_exports_it(sizes, channels, groups):
    body = """grouped = Reshape(a, by_group)  normal = InstanceNormalization(grouped, scale, shift)
      shape = Shape(a)  back = Reshape(normal, shape)  b = Relu(back)"""
    constants = {"by_group": np.array([0, groups, -1]), "scale": floats(groups), "shift": floats(groups, seed=1)}
    model = between_convolutions(body, sizes, channels, **constants)
    assert_as_onnxruntime(model, {"x": floats(2, 37, 29, 48)})
    spaces = transposing(model, x=(2, 37, 29, 48))
    assert all(len(space) < 3 or 1 in space[2:] for space in spaces), "an image was transposed"


def test_upsampling_keeps_the_channels_last():
    model = between_convolutions(
        'b = Resize<mode = "nearest">(a, , scales)', "H, W", 32, scales=np.float32([1, 1, 2, 3])
    )
    assert_as_onnxruntime(model, {"x": floats(2, 7, 9, 48)})
    assert not transposing(model, x=(2, 7, 9, 48))


@pytest.mark.parametrize("last", ["Sigmoid", "Softmax<axis = 1>"])
def test_a_segmenters_scores_are_transposed_before_they_are_enlarged(last):
    text = f"""(float[N, 9, 7, 48] x) => (y) {{
      image = Transpose<perm = [0, 3, 1, 2]>(x)  scores = Conv(image, w)
      large = Resize<mode = "linear">(scores, , scales)  y = {last}(large)
    }}"""
    model = model_of(text, w=floats(21, 48, 1, 1) / 7, scales=np.float32([1, 1, 4, 4]))
    assert_as_onnxruntime(model, {"x": floats(2, 9, 7, 48)})
    assert not transposing(model, x=(2, 9, 7, 48)), "the convolution's epilogue should have done it"


def test_a_transposed_operand_with_many_reads_is_transposed_once():
    model = parse("""(float[50, 60] a, float[50, 60] b, float[60, 50] shared) => (y, z) {
      t = Transpose(shared)  p = Add(a, t)  y = Softmax(p)  q = Mul(b, t)  z = Softmax<axis = 0>(q)
    }""")
    assert_as_onnxruntime(model, {"a": floats(50, 60), "b": floats(50, 60, seed=1), "shared": floats(60, 50)})
    assert len(transposing(model, a=(50, 60), b=(50, 60), shared=(60, 50))) == 1


def test_the_gradient_of_a_transposed_weight_is_not_transposed():
    model = model_of("(float[N, 40] x) => (float[N, 24] y) { y = Gemm<transB = 1>(x, w) }", w=floats(24, 40))
    assert_as_onnxruntime(sx.grad(model, "y", ["w"]), {"x": floats(9, 40)})
    assert not transposing(sx.grad(model, "y", ["w"]), x=(9, 40))
    assert ("gemm", (24, 9, 40)) in [
        (step.kind, step.sizes) for step in compiled(sx.grad(model, "y", ["w"])).plan({"x": (9, 40)})
    ]


def test_a_concatenation_is_built_in_the_array_that_returns_it():
    model = parse("""(float[2, n, 8] past, float[2, 1, 8] new) => (present, again, y) {
      present = Concat<axis = 1>(past, new)  again = Identity(present)  y = Softmax<axis = 1>(present)
    }""")
    evaluator, feeds = compiled(model), {"past": floats(2, 5, 8), "new": floats(2, 1, 8)}
    present, again, _ = results = evaluator.run(None, feeds)
    assert_same(results, onnxruntime_results(model, feeds), 1e-5, 1e-6)
    assert not np.shares_memory(present, again)
    alone = compiled(parse("(float[n] a, float[m] b) => (y) { y = Concat<axis = 0>(a, b) }"))
    assert len(steps(alone, {"a": floats(5), "b": floats(3)})) == 2


@pytest.mark.parametrize("length", [2, 3, 7, 9, 10, 15, 17, 33, 47, 49])
def test_short_rows_of_every_remainder(length):
    model = parse(f"""(float[n, {length}] x, float[{length}, n] z) => (rows, columns, first, mixed) {{
      rows = LogSoftmax(x)  columns = Softmax<axis = 0>(x)  first = ArgMax<axis = 1>(x)
      t = Transpose(z)  less = Less(x, t)  mixed = Where(less, rows, t)
    }}""")
    assert_as_onnxruntime(model, {"x": floats(21, length), "z": floats(length, 21)})


def test_patches_are_unfolded_and_folded_without_moving_the_channels():
    """As in MobileViT, which joins the channels with the rows of patches before it transposes."""
    body = """
      r1 = Reshape(a, s1)  t1 = Transpose<perm = [0, 2, 1, 3]>(r1)  r2 = Reshape(t1, s2)
      t2 = Transpose<perm = [0, 3, 2, 1]>(r2)  tokens = Reshape(t2, s3)  mixed = MatMul(tokens, w)
      r3 = Reshape(mixed, s4)  t3 = Transpose<perm = [0, 3, 2, 1]>(r3)  r4 = Reshape(t3, s5)
      t4 = Transpose<perm = [0, 2, 1, 3]>(r4)  b = Reshape(t4, s6)"""
    shapes = [-1, 2, 4, 2], [-1, 24, 12, 4], [-1, 12, 24], [-1, 4, 12, 24], [-1, 4, 2, 2], [-1, 24, 6, 8]
    constants = {f"s{number}": np.array(shape) for number, shape in enumerate(shapes, 1)}
    model = between_convolutions(body, "6, 8", 24, w=floats(24, 24) / 5, **constants)
    assert_as_onnxruntime(model, {"x": floats(2, 6, 8, 48)})
    assert transposing(model, x=(2, 6, 8, 48)) == []
