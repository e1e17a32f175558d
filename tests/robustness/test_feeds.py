"""Ordinary input gives the same result as clean input, and a lossy conversion is refused by name."""

import ml_dtypes
import numpy as np
import pytest

import sardonyx as sx
from tests.support.matching import assert_same
from tests.support.models import parse

CLEAN = np.arange(12, dtype=np.float32).reshape(3, 4)


class Foreign:
    """A tensor of another library."""

    __dlpack__, __dlpack_device__ = CLEAN.__dlpack__, CLEAN.__dlpack_device__


def doubler(declared, device):
    return sx.Evaluator(parse(f"g ({declared} x) => ({declared} y) {{ y = Add(x, x) }}"), device)


ORDINARY = {
    "strided": CLEAN.repeat(2, 1)[:, ::2],
    "reversed": CLEAN[::-1].copy()[::-1],
    "Fortran": np.asfortranarray(CLEAN),
    "read-only": np.frombuffer(CLEAN.tobytes(), np.float32).reshape(3, 4),
    "unaligned": np.frombuffer(bytearray(b"!" + CLEAN.tobytes()), np.float32, offset=1).reshape(3, 4),
    "big-endian": CLEAN.astype(">f4"),
    "float64": CLEAN.astype(np.float64),
    "integers": CLEAN.astype(np.int16),
    "list": CLEAN.tolist(),
    "memoryview": memoryview(CLEAN),
    "DLPack": Foreign(),
}


@pytest.mark.parametrize("value", ORDINARY.values(), ids=ORDINARY)
def test_ordinary_input(value, device):
    evaluator = doubler("float[3,4]", device)
    for fed in (value, CLEAN, value):  # What was accepted before must not let anything slip through.
        assert_same(evaluator.run(None, {"x": fed}), [2 * CLEAN])


@pytest.mark.parametrize("value", [3, np.uint8(3), np.int32(3), np.array(3, ">i8")], ids=repr)
def test_scalars(value, device):
    assert_same(doubler("int64", device).run(None, {"x": value}), [np.array(6)])


@pytest.mark.parametrize(
    ("declared", "value"),
    [
        ("int32", 2**31),
        ("uint8", -1),
        ("int64", np.uint64(2**63)),
        ("int64", 2**70),
        ("int64", 1.5),
        ("float", 1e300),
        ("float", 2**24 + 1),
        ("float", 1j),
        ("float", "1"),
        ("float", None),
        ("float[2,N]", [[1], [2, 3]]),
        ("float[2]", np.ma.array([1, 2], np.float32, mask=[0, 1])),
        ("string[2]", np.array(["a", 1], object)),
        ("string[1]", np.array([b"\xff"])),
    ],
    ids=repr,
)
def test_lossy_input(declared, value):
    evaluator = sx.Evaluator(parse(f"g ({declared} x) => ({declared} y) {{ y = Identity(x) }}"), "reference")
    with pytest.raises(sx.Error, match="input 'x'"):
        evaluator.run(None, {"x": value})


@pytest.mark.parametrize("value", [["é"], np.array(["é"]), np.array(["é".encode()]), np.array(["é".encode()], object)])
def test_strings(value, device):
    evaluator = sx.Evaluator(parse("g (string[1] x) => (string[1] y) { y = StringConcat(x, x) }"), device)
    assert evaluator.run(None, {"x": value})[0].tolist() == ["éé"]


@pytest.mark.parametrize(("names", "feeds"), [("y", {"x": 1}), (None, [1]), (None, None), ([["y"]], {"x": 1})])
def test_arguments_of_the_wrong_kind(names, feeds):
    with pytest.raises(sx.Error, match="must be a"):
        doubler("float", "reference").run(names, feeds)


def identity(declared):
    return sx.Evaluator(parse(f"g ({declared}[n] x) => (y) {{ y = Identity(x) }}"), "reference")


@pytest.mark.parametrize(
    ("declared", "fed"), [("string", ["a\0", ""]), ("uint64", [2**64 - 1, 1]), ("complex64", [1j])]
)
def test_lists_keep_what_numpy_would_lose(declared, fed):
    assert identity(declared).run(None, {"x": fed})[0].tolist() == fed


def test_a_number_is_not_taken_for_a_string():
    with pytest.raises(sx.Error, match="'x' holds 1"):
        identity("string").run(None, {"x": [1, "a"]})


def test_a_pending_negation_is_not_dropped():
    torch = pytest.importorskip("torch", reason="needs the torch extra")
    with pytest.raises(sx.Error, match="resolve_neg"):
        identity("float").run(None, {"x": torch.tensor([1j]).conj().imag})


@pytest.mark.parametrize(("declared", "dtype"), [("bfloat16", ml_dtypes.bfloat16), ("float", np.float32)])
def test_a_bfloat16_tensor_of_pytorch(declared, dtype, device):
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")
    tensor = torch.from_numpy(CLEAN).bfloat16().T
    assert_same(doubler(f"{declared}[4,3]", device).run(None, {"x": tensor}), [(2 * CLEAN.T).astype(dtype)])
