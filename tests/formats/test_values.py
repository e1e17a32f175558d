import ml_dtypes
import numpy as np
import onnx
import pytest

import sardonyx as sx
from sardonyx.formats.load import load
from sardonyx.formats.reading import read_feeds
from sardonyx.formats.writing import write_values
from tests.support.matching import assert_same

VALUES = {
    "float[2,2]": np.array([[0.1, np.nan], [-np.inf, 3]], np.float32),
    "int64[2]": np.array([2**62 + 1, -3]),
    "uint64[2]": np.array([2**64 - 1, 3], np.uint64),
    "bool": np.array(True),
    "float16[0,3]": np.zeros((0, 3), np.float16),
    "bfloat16[2]": np.array([1.5, -2], ml_dtypes.bfloat16),
    "string[2]": np.array(["é", ""], object),
    "seq(float[N])": [np.ones(2, np.float32), np.zeros(1, np.float32)],
}
CANNOT_HOLD = {"bfloat16[2]": (".npy", ".npz"), "string[2]": (".safetensors",)}
CANNOT_HOLD["seq(float[N])"] = (".npy", ".npz", ".safetensors")


def graph(inputs):
    return load(onnx.parser.parse_graph(f"g ({inputs}) => () {{}}")).graph


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".pb", ".safetensors", ".json", ""])
@pytest.mark.parametrize("declared", VALUES)
def test_what_is_written_is_read_back(declared, suffix, tmp_path):
    path, values = tmp_path / f"a=b é{suffix}", {"file": VALUES[declared]}
    if suffix in CANNOT_HOLD.get(declared, ()):
        with pytest.raises(sx.Error, match="cannot write"):
            write_values(path, values)
        return
    write_values(path, values, "input")
    for source in (str(path), f"file={path}"):
        assert_same(read_feeds(graph(f"{declared} file"), [source])["file"], VALUES[declared], 0, 0)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_takes_the_declared_types(encoding, tmp_path):
    (path := tmp_path / "in.JSON").write_bytes('{\r\n"x": [[1, 2.5]],\r\n"n": 3}\r\n'.encode(encoding))
    feeds = read_feeds(graph("float[1,2] x, int32 n"), [str(path)])
    assert_same([feeds["x"], feeds["n"]], [np.array([[1, 2.5]], np.float32), np.array(3, np.int32)])


def test_nameless_values_go_in_order(tmp_path):
    (folder := tmp_path / "test_data_set_0").mkdir()
    for index in range(11):
        onnx.save_tensor(onnx.numpy_helper.from_array(np.array(index)), folder / f"input_{index}.pb")
    model = graph(", ".join(f"int64 x{index}" for index in range(11)))
    assert read_feeds(model, [str(tmp_path)]) == {f"x{index}": index for index in range(11)}
    assert read_feeds(model, [str(folder / "input_4.pb"), str(folder / "input_2.pb")]) == {"x0": 4, "x1": 2}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '{"x": [1], "x": [2]}', "appears 2 times"),
        ("a.json", '{"x": [1.5]}', "must be int64"),
        ("a.json", '{"x": [[1], [2, 3]]}', "cannot be read as an array"),
        ("a.json", '{"x": {"dtype": "int64", "shape": [1], "values": [1.5]}}', "must be int64"),
        ("a.json", '{"x": [1,', "cannot read"),
        ("a.json", '{"x": [1, null]}', "must hold numbers, but holds null"),
        ("a.mat", "1", "format is not known"),
        *(
            (f"a{suffix}", text, "cannot read")
            for suffix in (".npy", ".npz", ".pb", ".safetensors")
            for text in ("", "PK\3\4")
        ),
    ],
)
def test_bad_files(name, content, message, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(sx.Error, match=message):
        read_feeds(graph("int64[N] x"), [str(tmp_path / name)])


def test_pickles_are_refused(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.array([{}], object))
    with pytest.raises(sx.Error, match="pickle"):
        read_feeds(graph("int64[N] x"), [str(tmp_path / "a.npz")])


def test_8_bit_floats_in_safetensors(tmp_path):
    values = {"x": np.array([1, -0.5], ml_dtypes.float8_e4m3fn), "n": np.array([3])}
    write_values(path := tmp_path / "a.safetensors", values)
    feeds = read_feeds(graph("float8e4m3fn[2] x, int64[1] n"), [str(path)])
    assert_same([feeds[name] for name in values], list(values.values()), 0, 0)


def test_damaged_numpy_files(tmp_path):
    np.save(array := tmp_path / "a.npy", np.zeros(2))
    array.write_bytes(array.read_bytes().replace(b"(2,)", b"(2,("))
    np.savez(archive := tmp_path / "a.npz", x=np.zeros(2))
    encrypted = bytearray(archive.read_bytes())
    encrypted[encrypted.index(b"PK\1\2") + 8] |= 1
    archive.write_bytes(encrypted)
    (text := tmp_path / "b.npy").write_text("1, 2")
    (huge := tmp_path / "a.json").write_text("[1e999]")
    for path, message in {array: "EOF", archive: "encrypted", text: "not one of NumPy's", huge: "too large"}.items():
        with pytest.raises(sx.Error, match=f"cannot read .*{message}"):
            read_feeds(graph("float[N] x"), [str(path)])


def test_a_refused_value_leaves_the_previous_file(tmp_path):
    (path := tmp_path / "a.npy").write_bytes(b"previous")
    with pytest.raises(sx.Error, match="cannot hold"):
        write_values(path, {"x": [np.zeros(1)]})
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"previous")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" \n", "it is empty"),
        ('// feeds\n{"x": [1]}', "not valid JSON at line 1, column 1, near '// feeds"),
        ('```json\n{"x": [1]}\n```', "not valid JSON at line 1, column 1, near '```json"),
        ('{\n"x": [1],}', r"not valid JSON at line 2, .*\[1\],}"),
    ],
)
def test_what_is_not_json_is_quoted(text, message, tmp_path):
    (tmp_path / "feeds.json").write_text(text)
    with pytest.raises(sx.Error, match=message):
        read_feeds(graph("float[1] x"), [str(tmp_path / "feeds.json")])
