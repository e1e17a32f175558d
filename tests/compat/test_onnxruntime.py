"""Small programs give the same results, result types and exception classes on ONNX Runtime and on the drop-in."""

import importlib
import json
import logging
import queue
import threading
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import sardonyx.compat.onnxruntime as drop_in
from sardonyx.compat.onnxruntime.capi.onnxruntime_pybind11_state import Fail, NotImplemented
from sardonyx.compat.onnxruntime.transformers.io_binding_helper import TypeHelper
from sardonyx.ops.elementwise.random import seed_process

AFFINE = """affine (float[n, 2] x, float[2] w) => (float[n, 2] y, float[?, ?] z)
    <float[2] w = {1, 2}, float[2] c = {3, 4}> { h = Add(x, w)  y = Mul(h, c)  z = Neg(y) }"""
X = np.arange(6, dtype=np.float32).reshape(3, 2)
PAIR = np.array([5, 6], np.float32)


def parse(text=AFFINE, ir_version=10):
    return onnx.parser.parse_model(
        f'<ir_version: {ir_version}, opset_import: ["": 21, "ai.onnx.ml": 3, "my": 1]>{text}'
    )


def session(ort, text=AFFINE, options=None, **arguments):
    return ort.InferenceSession(parse(text).SerializeToString(), options, **arguments)


def identity(ort, declared, value):
    return session(ort, f"g ({declared} x) => ({declared} y) {{ y = Identity(x) }}").run(None, {"x": value})


def having(options, **settings):
    for name, value in settings.items():
        setattr(options, name, value)
    return options


def calling(options, method, *arguments):
    getattr(options, method)(*arguments)
    return options


def value(ort, array=X):
    return ort.OrtValue.ortvalue_from_numpy(array.copy())


def described(values):
    return [(each.name, each.type, each.shape, str(each)) for each in values]


def plain(result):
    """`result` in a form that is equal to another only if all their types are equal too."""
    if isinstance(result, np.ndarray):
        return np.ndarray, result.dtype, result.shape, result.tolist(), result.flags.writeable
    if isinstance(result, list | tuple):
        return type(result), [plain(each) for each in result]
    if isinstance(result, dict):
        return dict, [plain(each) for each in result.items()]
    return type(result), result


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


RESULTS = {
    "all outputs": lambda ort: [session(ort).run(names, {"x": X}) for names in (None, [], ("z", "y", "z"))],
    "names from a generator": lambda ort: session(ort).run((name for name in "zy"), {"x": X}),
    "missing strings": lambda ort: identity(ort, "string[n]", np.array(["a", None, np.nan, 3], object)),
    "keywords": lambda ort: session(ort).run(output_names=["y"], input_feed={"x": X}, run_options=ort.RunOptions()),
    "lists": lambda ort: [session(ort).run(["y"], {"x": x}) for x in ([[1, 2]], [PAIR, PAIR])],
    "strides": lambda ort: session(ort).run(["y"], {"x": X[::-1, ::-1]}),
    "an OrtValue as a feed": lambda ort: session(ort).run(["y"], {"x": value(ort)}),
    "an overridden initializer": lambda ort: session(ort).run(["y"], {"x": X, "w": PAIR}),
    "None is not a feed": lambda ort: session(ort).run(["y"], {"x": X, "w": None, "other": None}),
    "scalars": lambda ort: identity(ort, "int64", np.array(3)),
    "long long": lambda ort: identity(ort, "int64[1]", np.array([3], np.longlong)),
    "empty": lambda ort: identity(ort, "bool[n]", np.zeros(0, bool)),
    "strings": lambda ort: [identity(ort, "string[n]", x) for x in (np.array(["é"]), np.array(["a"], object), ["b"])],
    "sequences": lambda ort: identity(ort, "seq(float[2])", [PAIR, PAIR]),
    "optionals": lambda ort: [identity(ort, "optional(float[2])", x) for x in (None, PAIR)],
    "maps out": lambda ort: session(
        ort, 'g (float[n, 2] x) => (y) { y = ai.onnx.ml.ZipMap<classlabels_strings = ["a", "b"]>(x) }'
    ).run(None, {"x": X}),
    "maps in": lambda ort: session(
        ort, "g (map(int64, float) x) => (y) { y = ai.onnx.ml.DictVectorizer<int64_vocabulary = [4, 7]>(x) }"
    ).run(None, {"x": {7: 1.5}}),
    "inputs": lambda ort: described(
        session(
            ort,
            """g (float[-1, ?, n, "?", 3] x, seq(int8[2]) s, optional(bool[2]) o, map(string, double) m, float[] u)
                => (y) { y = Neg(x) }""",
        ).get_inputs()
    ),
    "outputs": lambda ort: described(
        session(
            ort,
            """g (float[n, 3] x, float[] u) => (y, float[a, b] z, float[] v, float[?, ?] t)
                { y = Neg(x)  z = Neg(x)  v = Neg(u)  t = Transpose(x) }""",
        ).get_outputs()
    ),
    "overridable initializers": lambda ort: [
        described(ort.InferenceSession(parse(text, version).SerializeToString()).get_overridable_initializers())
        for text in ["g (float[1] x, float[1] w) => (float[1] y) <float[1] w = {1}> { y = Add(x, w) }"]
        for version in (3, 10)
    ],
    "providers": lambda ort: [
        (each.get_providers(), each.get_provider_options())
        for each in (
            session(ort, providers=[("CPUExecutionProvider", {"arena_extend_strategy": "kSameAsRequested"})]),
            session(ort, providers=["CPUExecutionProvider"], provider_options=[{}], disabled_optimizers=["A"]),
        )
    ],
    "the process": lambda ort: (
        ort.get_device(),
        ort.get_available_providers()[-1],
        "CUDAExecutionProvider" in ort.get_all_providers(),
        ort.disable_telemetry_events(),
        ort.set_default_logger_verbosity(0),
        ort.get_version_string() == ort.__version__,
    ),
    "no profile": lambda ort: (session(ort).end_profiling(), session(ort).get_profiling_start_time_ns()),
    "entries": lambda ort: (
        calling(ort.SessionOptions(), "add_session_config_entry", "a", "1").get_session_config_entry("a"),
        calling(ort.RunOptions(), "add_run_config_entry", "a", "2").get_run_config_entry("a"),
    ),
}


def program(function):
    RESULTS[function.__name__] = function
    return function


@program
def from_a_path_with_metadata(ort):
    model = having(parse(), producer_name="maker", domain="org", doc_string="text", model_version=4)
    model.graph.doc_string = "more"
    onnx.helper.set_model_props(model, {"character": "a\nb"})
    onnx.save(model, "model.onnx")
    opened = ort.InferenceSession(Path("model.onnx"))
    fields = [
        "producer_name",
        "graph_name",
        "domain",
        "description",
        "graph_description",
        "version",
        "custom_metadata_map",
    ]
    found = [getattr(each.get_modelmeta(), field) for each in (opened, session(ort)) for field in fields]
    return found, opened._model_path, opened.run(None, {"x": X})


@program
def defaults_and_enums(ort):
    pairs = (ort.SessionOptions(), onnxruntime.SessionOptions), (ort.RunOptions(), onnxruntime.RunOptions)
    settings = [
        repr(getattr(options, name))
        for options, original in pairs
        for name, member in vars(original).items()
        if isinstance(member, property)
    ]
    assert len(settings) > 15
    kinds = ort.GraphOptimizationLevel, ort.ExecutionMode, ort.ExecutionOrder, ort.OrtAllocatorType
    return settings, [{name: (int(each), str(each)) for name, each in kind.__members__.items()} for kind in kinds]


@program
def settings_are_read_back(ort):
    options = having(ort.SessionOptions(), intra_op_num_threads=np.int64(1), enable_mem_pattern=False, logid="a")
    options.execution_mode = ort.ExecutionMode.ORT_PARALLEL
    kept = session(ort, options=options).get_session_options()
    options.logid = "b"
    return kept.intra_op_num_threads, kept.enable_mem_pattern, kept.logid, str(kept.execution_mode)


@program
def free_dimensions(ort):
    model = parse()
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    by_name = calling(ort.SessionOptions(), "add_free_dimension_override_by_name", "n", 3)
    by_denotation = calling(ort.SessionOptions(), "add_free_dimension_override_by_denotation", "data_batch", 3)
    sessions = [ort.InferenceSession(model.SerializeToString(), options) for options in (by_name, by_denotation)]
    return [(described(each.get_inputs() + each.get_outputs()), each.run(None, {"x": X})) for each in sessions]


@program
def added_initializers(ort):
    options, added = ort.SessionOptions(), value(ort, PAIR)
    for name in ("c", "w", "unused"):
        options.add_initializer(name, added)
    return session(ort, options=options).run(None, {"x": X})


@program
def external_data_from_elsewhere(ort):
    model = parse("g (float[n, 2] x) => (float[n, 200] y) { y = MatMul(x, w) }")
    weights = np.arange(400, dtype=np.float32).reshape(2, 200)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    Path(folder := ort.__name__).mkdir()
    onnx.save(model, f"{folder}/model.onnx", save_as_external_data=True, location="data", size_threshold=0)
    added, data = value(ort, -weights), (weights * 2).tobytes()
    choices = [
        ("add_external_initializers", ["w"], [added]),
        ("add_external_initializers_from_files_in_memory", ["data"], [data], [len(data)]),
        ("add_session_config_entry", "session.model_external_initializers_file_folder_path", folder),
    ]
    content = Path(folder, "model.onnx").read_bytes()
    return [ort.InferenceSession(content, calling(ort.SessionOptions(), *each)).run([], {"x": X}) for each in choices]


@program
def the_saved_model(ort):
    options = having(ort.SessionOptions(), optimized_model_filepath=f"{ort.__name__}.onnx")
    session(ort, options=having(options, graph_optimization_level=ort.GraphOptimizationLevel.ORT_ENABLE_BASIC))
    return onnxruntime.InferenceSession(options.optimized_model_filepath).run(None, {"x": X})


@program
def cuda_falls_back(ort):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        opened = session(ort, providers=[("CUDAExecutionProvider", {"device_id": 0}), "CPUExecutionProvider"])
        opened.set_providers(["CUDAExecutionProvider"])
    said = [(each.category.__name__, str(each.message).partition(".")[0]) for each in caught]
    return said, opened.get_providers(), opened.run(None, {"x": X})


@program
def malformed_providers_fall_back(ort):
    cpu = "CPUExecutionProvider"
    choices = [([cpu], []), ([cpu], [None]), ([cpu], [{}, {}]), ([None], None), ({cpu}, None)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [session(ort, providers=names, provider_options=each).get_providers() for names, each in choices]


SCALED = "g (float[n, 2] x, float k) => (float[n, 2] y, float z) { y = Mul(x, k)  z = Neg(k) }"


@program
def a_scalar_input_takes_any_shape(ort):
    opened = session(ort, SCALED)
    return [opened.run(None, {"x": X, "k": k}) for k in (PAIR[:1], np.array(2, np.float32), [3], PAIR)]


@program
def asynchronous_runs(ort):
    opened, answers = session(ort, options=having(ort.SessionOptions(), intra_op_num_threads=2)), queue.Queue()
    caller, found = threading.get_ident(), []

    def callback(results, user_data, error):
        answers.put((results, user_data, type(error).__name__, bool(error), threading.get_ident() == caller))

    for x in (X, PAIR):
        opened.run_async(["y"], {"x": x}, callback, "mine")
        found.append(answers.get(timeout=60))
    return found


@program
def values(ort):
    array = X.copy()
    shared, fresh = ort.OrtValue.ortvalue_from_numpy(array), ort.OrtValue.ortvalue_from_shape_and_type([3, 2], 1)
    shared.update_inplace(-X)
    fresh.update_inplace(shared)
    (result,) = session(ort).run_with_ort_values(["y"], {"x": fresh})
    halves = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(np.ones(2, np.uint16), onnx.TensorProto.BFLOAT16)
    questions = [
        "device_name",
        "shape",
        "data_type",
        "element_type",
        "tensor_size_in_bytes",
        "has_value",
        "is_tensor",
        "is_sparse_tensor",
        "is_tensor_sequence",
    ]
    answers = [getattr(each, question)() for each in (shared, result, halves) for question in questions]
    addresses = shared.data_ptr(), shared.numpy().ctypes.data, ort.OrtValue.from_dlpack(array).data_ptr()
    assert {*addresses, ort.OrtValue.from_dlpack(array.__dlpack__()).data_ptr()} == {array.ctypes.data}
    return answers, array, np.asarray(result), np.from_dlpack(result).tolist(), isinstance(result, ort.OrtValue)


@program
def a_sequence_value(ort):
    opened = session(ort, "g (float[n, 2] x) => (seq(float[n, 2]) y) { y = SequenceConstruct(x, x) }")
    (result,) = opened.run_with_ort_values(None, {"x": value(ort)})
    return result.data_type(), result.is_tensor(), result.is_tensor_sequence()


@program
def bound_buffers(ort):
    opened, x, y, found = session(ort), X.copy(), np.zeros_like(X), []
    binding = opened.io_binding()
    binding.bind_output("z")
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    binding.bind_input("x", "cpu", 0, onnx.TensorProto.FLOAT, x.shape, x.ctypes.data)
    for _ in range(2):
        binding.synchronize_inputs()
        found.append(opened.run_with_iobinding(binding))
        binding.synchronize_outputs()
        found += y.copy(), binding.copy_outputs_to_cpu(), binding.get_outputs()[1].data_ptr() == y.ctypes.data
        x += 1
    binding.clear_binding_outputs()
    binding.clear_binding_inputs()
    binding.bind_cpu_input("x", X[:1])
    binding.bind_output("y")
    opened.run_with_iobinding(binding, ort.RunOptions())
    return found, [each.numpy() for each in binding.get_outputs()]


@program
def one_value_bound_as_input_and_output(ort):
    opened, state = session(ort), value(ort)
    binding = ort.IOBinding(opened)
    binding.bind_ortvalue_input("x", state)
    binding.bind_ortvalue_output("y", state)
    opened.run_with_iobinding(binding)
    opened.run_with_iobinding(binding)
    return state.numpy()


@program
def a_profile(ort):
    opened = session(ort, options=having(ort.SessionOptions(), enable_profiling=True, profile_file_prefix="trace"))
    results = [opened.run(["y"], {"x": X}) for _ in range(2)]
    events = json.loads(Path(path := opened.end_profiling()).read_text())
    assert path.startswith("trace_") and opened.get_profiling_start_time_ns() > 0
    assert all(event.keys() == {"cat", "pid", "tid", "dur", "ts", "ph", "name", "args"} for event in events)
    operators = {name for event in events if event["cat"] == "Node" for name in event["args"]["op_name"].split("+")}
    return results, [event["name"] for event in events].count("model_run"), operators >= {"Add", "Mul"}


@pytest.mark.parametrize("name", RESULTS)
def test_results_are_equal(name):
    assert plain(RESULTS[name](drop_in)) == plain(RESULTS[name](onnxruntime))


def bound(ort, x=X, y=None, other=False):
    opened = session(ort)
    binding = opened.io_binding()
    if x is not None:
        binding.bind_cpu_input("x", x)
    if y is not None:
        binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_numpy(y))
    (session(ort) if other else opened).run_with_iobinding(binding)


def operator(ort, op_type, second):
    text = f"g (float[n] a, {'float' if second.dtype.kind == 'f' else 'int64'}[m] b) => (y) {{ y = {op_type}(a, b) }}"
    return session(ort, text).run(None, {"a": PAIR, "b": second})


def with_option(ort, *call):
    return session(ort, options=calling(ort.SessionOptions(), *call))


FAILURES = {
    "no file": ("NoSuchFile", lambda ort: ort.InferenceSession("absent.onnx")),
    "another file": ("InvalidProtobuf", lambda ort: ort.InferenceSession(__file__)),
    "other bytes": ("InvalidProtobuf", lambda ort: ort.InferenceSession(b"not a model")),
    "no bytes": ("InvalidArgument", lambda ort: ort.InferenceSession(b"")),
    "a proto": ("TypeError", lambda ort: ort.InferenceSession(parse())),
    "unknown operator": ("InvalidGraph", lambda ort: session(ort, "g (float x) => (float y) { y = Other(x) }")),
    "custom operator": ("Fail", lambda ort: session(ort, "g (float x) => (float y) { y = my.Other(x) }")),
    "missing attribute": ("InvalidGraph", lambda ort: session(ort, "g (float x) => (float y) { y = Cast(x) }")),
    "missing input": ("ValueError", lambda ort: session(ort).run(None, {})),
    "None": ("Fail", lambda ort: session(ort).run(None, {"x": None})),
    "fed intermediate": ("InvalidArgument", lambda ort: session(ort).run(None, {"x": X, "h": X})),
    "fed constant": ("InvalidArgument", lambda ort: session(ort).run(None, {"x": X, "c": PAIR})),
    "wanted intermediate": ("InvalidArgument", lambda ort: session(ort).run(["h"], {"x": X})),
    "a name for a list": ("TypeError", lambda ort: session(ort).run("y", {"x": X})),
    "element type": ("InvalidArgument", lambda ort: session(ort).run(None, {"x": X.astype(np.float64)})),
    "rank": ("InvalidArgument", lambda ort: session(ort).run(None, {"x": PAIR})),
    "size": ("InvalidArgument", lambda ort: session(ort).run(None, {"x": X.T})),
    "a ragged list": ("RuntimeError", lambda ort: session(ort).run(None, {"x": [[1, 2], [3]]})),
    "a number": ("RuntimeError", lambda ort: identity(ort, "float", 1.0)),
    "broadcast": ("Fail", lambda ort: operator(ort, "Add", X.ravel())),
    "reshape": ("Fail", lambda ort: operator(ort, "Reshape", np.array([5]))),
    "index": ("InvalidArgument", lambda ort: operator(ort, "Gather", np.array([5]))),
    "terminated": ("Fail", lambda ort: session(ort).run(None, {"x": X}, having(ort.RunOptions(), terminate=True))),
    "misspelt setting": ("AttributeError", lambda ort: having(ort.SessionOptions(), intra_op_threads=1)),
    "setting's type": ("TypeError", lambda ort: having(ort.SessionOptions(), intra_op_num_threads="2")),
    "number for an enum": ("TypeError", lambda ort: having(ort.SessionOptions(), graph_optimization_level=1)),
    "no entry": ("RuntimeError", lambda ort: ort.RunOptions().get_run_config_entry("a")),
    "library": ("Fail", lambda ort: with_option(ort, "register_custom_ops_library", "absent.so")),
    "canceled": ("ModelLoadCanceled", lambda ort: with_option(ort, "set_load_cancellation_flag", True)),
    "not external": ("Fail", lambda ort: with_option(ort, "add_external_initializers", ["c"], [value(ort, PAIR)])),
    "overridden size": (
        "InvalidArgument",
        lambda ort: with_option(ort, "add_free_dimension_override_by_name", "n", 4).run(None, {"x": X}),
    ),
    "providers": ("ValueError", lambda ort: session(ort, providers=[3], enable_fallback=False)),
    "severity": ("RuntimeError", lambda ort: ort.set_default_logger_severity(9)),
    "value on CUDA": ("RuntimeError", lambda ort: ort.OrtValue.ortvalue_from_numpy(X, "cuda")),
    "value of strings": ("RuntimeError", lambda ort: value(ort, np.array(["a"]))),
    "update's size": ("RuntimeError", lambda ort: value(ort).update_inplace(PAIR)),
    "no bound output": ("RuntimeError", lambda ort: bound(ort)),
    "no bound input": ("RuntimeError", lambda ort: bound(ort, None, X.copy())),
    "bound name": ("RuntimeError", lambda ort: session(ort).io_binding().bind_cpu_input("h", X)),
    "bound input's type": ("RuntimeError", lambda ort: bound(ort, X.astype(np.float64), X.copy())),
    "buffer's shape": ("RuntimeError", lambda ort: bound(ort, X[:1], X.copy())),
    "buffer's type": ("RuntimeError", lambda ort: bound(ort, X, X.astype(np.float64))),
    "null buffer": ("RuntimeError", lambda ort: session(ort).io_binding().bind_output("y", "cpu", 0, 1, [1, 2], 0)),
    "half a buffer": ("ValueError", lambda ort: session(ort).io_binding().bind_output("y", buffer_ptr=8)),
    "another's binding": ("ValueError", lambda ort: bound(ort, X, X.copy(), other=True)),
}


@pytest.mark.traps
@pytest.mark.parametrize("ort", [onnxruntime, drop_in], ids=["original", "drop-in"])
@pytest.mark.parametrize("name", FAILURES)
def test_exception_classes_are_equal(name, ort):
    expected, fail = FAILURES[name]
    with pytest.raises(Exception) as caught:
        fail(ort)
    assert caught.type.__name__ == expected
    assert caught.type.__module__ == "builtins" or caught.type is getattr(ort.capi._pybind_state, expected)


def test_every_exception_class_exists():
    original = vars(onnxruntime.capi.onnxruntime_pybind11_state)
    names = {name for name, each in original.items() if isinstance(each, type) and issubclass(each, Exception)}
    assert "Fail" in names and names <= vars(drop_in.capi.onnxruntime_pybind11_state).keys()


def test_terminate_stops_a_run_under_way():
    """One kernel would take hours. Before it starts, a run reads the flag a few times, but not twenty."""

    class Watched(drop_in.RunOptions):
        asked = 0

        @property
        def terminate(self):
            self.asked += 1
            return self.asked > 20

    opened = session(drop_in, "g (double[n, 1] a, double[m] b) => (y) { c = Pow(a, b)  d = Sin(c)  y = ReduceSum(d) }")
    endless = {"a": np.full((10**6, 1), 0.3), "b": np.full(10**6, 0.7)}
    assert not any(step.reason for step in opened._evaluator.plan(endless))
    with pytest.raises(Fail, match="terminate flag"):
        opened.run(None, endless, Watched())

    options, answers = drop_in.RunOptions(), queue.Queue()
    opened.run_async(None, endless, lambda *answer: answers.put(answer), None, options)
    options.terminate = True
    assert "terminate flag" in answers.get(timeout=60)[2]
    options.terminate = False
    (y,) = opened.run(None, {name: each[:3] for name, each in endless.items()}, options)
    np.testing.assert_allclose(y, 9 * np.sin(0.3**0.7))


def test_a_session_never_runs_a_file_that_replaced_its_own():
    onnx.save(parse(SCALED), "model.onnx")
    opened = drop_in.InferenceSession("model.onnx")
    onnx.save(parse(SCALED.replace("Neg", "Relu")), "model.onnx")
    with pytest.raises(Exception, match="changed"):
        opened.run(None, {"x": X, "k": PAIR})


def test_threads_take_effect():
    assert (
        session(drop_in, options=having(drop_in.SessionOptions(), intra_op_num_threads=1))._evaluator._device.threads
        == 1
    )


@pytest.mark.parametrize("entry", [("session.set_denormal_as_zero", "1"), ("session.load_model_format", "ORT")])
def test_a_setting_that_would_change_results_is_refused(entry):
    with pytest.raises(NotImplemented, match=entry[0]):
        with_option(drop_in, "add_session_config_entry", *entry)


def test_a_failed_run_writes_to_no_buffer():
    opened, fitting = session(drop_in), value(drop_in)
    binding = opened.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_ortvalue_output("y", fitting)
    binding.bind_ortvalue_output("z", value(drop_in, PAIR))
    with pytest.raises(RuntimeError, match=r"output 'z' is float32\[3, 2\], but is bound to a buffer of float32\[2\]"):
        opened.run_with_iobinding(binding)
    np.testing.assert_array_equal(fitting.numpy(), X)


def test_a_seed_makes_draws_repeatable(request):
    request.addfinalizer(lambda: seed_process(None))

    def draws(seed):
        drop_in.set_seed(seed)
        opened = session(drop_in, "g (float[n, 2] x) => (y) { y = RandomNormalLike(x) }")
        return [opened.run(None, {"x": X})[0].tolist() for _ in range(2)]

    first = draws(1)
    assert first == draws(1) != draws(2) and first[0] != first[1]


def test_severity_is_the_level_of_the_logger():
    drop_in.set_default_logger_severity(3)  # The fixture that captures the log puts the level back.
    assert logging.getLogger("sardonyx").level == logging.ERROR


@pytest.mark.torch
def test_type_helper():
    pytest.importorskip("torch", reason="ONNX Runtime's TypeHelper needs PyTorch")
    original = importlib.import_module("onnxruntime.transformers.io_binding_helper").TypeHelper

    def answers(helper, ort):
        names = [f"tensor({each})" for each in ("float", "float16", "int64", "int32", "uint8", "bool")]
        torch_types = [helper.ort_type_to_torch_type(name) for name in names]
        numpy_types = [np.dtype(helper.ort_type_to_numpy_type(name)) for name in names]
        back = [np.dtype(helper.torch_type_to_numpy_type(each)) for each in torch_types[:5]]
        opened = session(ort)
        maps = helper.get_io_onnx_type_map(opened), helper.get_io_torch_type_map(opened)
        return torch_types, numpy_types, back, maps, helper.get_output_type(opened, "y")

    assert answers(TypeHelper, drop_in) == answers(original, onnxruntime)
