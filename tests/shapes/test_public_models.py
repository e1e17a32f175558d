"""How much of real models is shaped, with every claim held to ONNX Runtime's runs."""

from functools import partial

import numpy as np
import onnx
import onnxruntime
import pytest

import sardonyx as sx
from tests.support import hub
from tests.support.annotations import assert_holds, names_in, shapes

MINILM_FEEDS = [hub.minilm_feeds(*sizes) for sizes in ((1, 1), (3, 7), (2, 33))]
# With noisy durations, the sizes that depend on data differ from each other.
PIPER_FEEDS = [hub.piper_feeds(length) | {"scales": np.array([0, 0.3, 3], np.float32)} for length in (1, 4, 9)]


@pytest.mark.hub
@pytest.mark.parametrize(
    ("download", "runs", "shaped", "total"),
    [
        (hub.minilm, MINILM_FEEDS, 491, 491),
        (partial(hub.minilm, "model_quantized"), MINILM_FEEDS, 674, 674),
        (hub.piper, PIPER_FEEDS, 2936, 3854),
    ],
    ids=["minilm", "quantized", "piper"],
)
def test_counts_and_claims(download, runs, shaped, total):
    inferred, exposed = sx.infer_shapes(download()), onnx.load(download())
    computed = [name for node in exposed.graph.node if node.op_type != "Constant" for name in node.output]
    found = shapes(inferred.graph)
    given = {dim for each in inferred.graph.input for dim in found[each.name]}
    assert len(computed) == total
    assert sum(all(names_in(dim) <= given for dim in found[name]) for name in computed) >= shaped

    del exposed.graph.output[:]
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in computed)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    onnxruntime.set_seed(0)
    session = onnxruntime.InferenceSession(exposed.SerializeToString(), options)
    for feeds in runs:
        values = feeds | dict(zip(computed, session.run(None, feeds), strict=True))
        assert assert_holds(inferred, values) == len(values)
        for info in inferred.graph.value_info:
            if info.name in values:
                assert onnx.helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type) == values[info.name].dtype
