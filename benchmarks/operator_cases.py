"""Nodes of the standard's operators, at sizes that real models have. `LEFT_OUT` says which operators have none."""

from dataclasses import dataclass, replace

import numpy as np

#: The newest opset that ONNX Runtime runs.
OPSET = 28


@dataclass(frozen=True)
class Drawn:
    """Uniform random numbers, which are fed unless they are a weight. Any other input of a case is a constant."""

    shape: tuple[int, ...]
    low: float = -2
    high: float = 2
    dtype: str = "float32"
    is_weight: bool = False

    def draw(self, generator):
        numbers = generator.random(self.shape, np.float32) * (self.high - self.low) + self.low
        return np.asarray(numbers if self.dtype.startswith("float") else np.floor(numbers)).astype(self.dtype)


class Case:
    """`name` is the operator's, and then any words that tell its cases apart."""

    def __init__(self, name, *inputs, outputs=1, opset=OPSET, **attributes):
        self.name, self.op_type = name, name.split()[0]
        self.inputs, self.outputs, self.opset, self.attributes = inputs, outputs, opset, attributes

    def build(self):
        """The serialized model, and its feeds."""
        import onnx
        from onnx import helper

        generator, feeds, weights = np.random.default_rng(0), {}, []
        names = ["" if each is None else f"x{index}" for index, each in enumerate(self.inputs)]
        for name, each in zip(names, self.inputs, strict=True):
            if isinstance(each, Drawn) and not each.is_weight:
                feeds[name] = each.draw(generator)
            elif name:
                array = each.draw(generator) if isinstance(each, Drawn) else np.asarray(each)
                weights.append(onnx.numpy_helper.from_array(array.astype("f") if array.dtype == "d" else array, name))
        node = helper.make_node(self.op_type, names, [f"y{index}" for index in range(self.outputs)], **self.attributes)
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in feeds.items()
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output]
        graph = helper.make_graph([node], self.op_type, inputs, outputs, weights)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=11)
        return model.SerializeToString(), feeds


def floats(*shape, low=-2, high=2):
    return Drawn(shape, low, high)


def weights(*shape, low=-0.1, high=0.1, dtype="float32"):
    return Drawn(shape, low, high, dtype, is_weight=True)


def indices(*shape, below, dtype="int64"):
    return Drawn(shape, 0, below, dtype)


def each_of(names, *inputs, **attributes):
    return [Case(name, *inputs, **attributes) for name in names.split()]


TOKENS, IMAGE, SCORES = floats(4, 128, 768), floats(1, 64, 56, 56), floats(1, 12, 128, 128)
PHOTO, MAP, LOGITS = floats(1, 3, 480, 640), floats(1, 256, 38, 50), floats(32, 32000)
POSITIVE, UNIT = replace(TOKENS, low=1, high=9), replace(TOKENS, low=-0.99, high=0.99)
FLAGS, WORDS = indices(*TOKENS.shape, below=2, dtype="bool"), indices(*TOKENS.shape, below=1 << 20, dtype="uint32")
BYTES, COUNTS = indices(*TOKENS.shape, below=256, dtype="uint8"), Drawn(TOKENS.shape, 1, 1000, "int64")
FEATURES, CHANNELS = weights(768), weights(64, low=0.5, high=1)
SCALE, ZERO = 0.02, np.uint8(128)
PADDED = {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1]}
HALVING = {"kernel_shape": [2, 2], "strides": [2, 2]}

_corners = np.random.default_rng(0).uniform(0, 18, (100, 2))
BOXES = np.hstack([_corners, _corners + np.random.default_rng(1).uniform(2, 18, (100, 2))])

ELEMENTWISE = [
    *each_of("Abs Neg Sign Ceil Floor Round Reciprocal Exp Erf Identity IsNaN IsInf Dropout", TOKENS),
    *each_of("Sin Cos Tan Atan Sinh Cosh Tanh Asinh", TOKENS),
    *each_of("Relu LeakyRelu ThresholdedRelu Elu Selu Celu Shrink Softplus Softsign", TOKENS),
    *each_of("Sigmoid HardSigmoid HardSwish Gelu Mish", TOKENS),
    *each_of("Log Sqrt Acosh", POSITIVE),
    *each_of("Asin Acos Atanh", UNIT),
    *each_of("Add Sub Mul Div Min Max Sum Mean", TOKENS, POSITIVE),
    *each_of("Equal Less LessOrEqual Greater GreaterOrEqual", *[indices(*TOKENS.shape, below=9, dtype="float32")] * 2),
    *each_of("And Or Xor", FLAGS, FLAGS),
    *each_of("BitwiseAnd BitwiseOr BitwiseXor", WORDS, WORDS),
    Case("Not", FLAGS),
    Case("BitwiseNot", WORDS),
    Case("BitShift", WORDS, replace(WORDS, high=12), direction="LEFT"),
    Case("BitCast", TOKENS, to=6),
    Case("Add of a bias", TOKENS, FEATURES),
    Case("Div of int64", COUNTS, 7),
    Case("Mod of int64", COUNTS, COUNTS),
    Case("Mod of floats", TOKENS, POSITIVE, fmod=1),
    Case("Pow", POSITIVE, TOKENS),
    Case("Pow by 2", TOKENS, 2.0),
    Case("Pow of int64", replace(COUNTS, high=9), replace(COUNTS, high=9)),
    Case("Exp of float64", replace(TOKENS, dtype="float64")),
    Case("Log of float64", replace(POSITIVE, dtype="float64")),
    Case("Tanh of float64", replace(TOKENS, dtype="float64")),
    Case("Add of float16", *[replace(TOKENS, dtype="float16")] * 2),
    Case("PRelu", IMAGE, weights(64, 1, 1)),
    Case("Clip", TOKENS, 0.0, 1.0),
    Case("Where", FLAGS, TOKENS, TOKENS),
    Case("Cast to float16", TOKENS, to=10),
    Case("Cast to int64", POSITIVE, to=7),
    Case("Cast from int64", COUNTS, to=1),
    Case("CastLike", BYTES, 0.0),
]

REDUCTIONS = [
    *each_of("ReduceSum ReduceMean ReduceMax ReduceMin ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSumExp", TOKENS, [2]),
    Case("ReduceLogSum", POSITIVE, [2]),
    Case("ReduceProd", replace(TOKENS, low=0.9, high=1.1), [2]),
    Case("ReduceSum of columns", TOKENS, [1]),
    Case("ReduceMax of all", TOKENS),
    *each_of("ArgMax ArgMin", LOGITS, axis=1),
    Case("ArgMax of channels", floats(1, 21, 256, 256), axis=1),
    Case("TopK", LOGITS, [50], outputs=2),
    Case("TopK as a sort", floats(32, 1000), [1000], outputs=2),
    *each_of("Softmax LogSoftmax Hardmax", SCORES),
    Case("Softmax of channels", floats(1, 21, 256, 256), axis=1),
    Case("CumSum", TOKENS, 2),
    Case("CumSum of columns", TOKENS, 1),
    Case("CumSum of a vector", floats(1 << 18, low=0), 0),
    Case("CumSum of int64", indices(32, 4096, below=2), 1),
    Case("CumProd", replace(TOKENS, low=0.9, high=1.1), 2),
    *each_of("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss", LOGITS, indices(32, below=32000)),
]

NORMALIZATIONS = [
    Case("BatchNormalization", IMAGE, *[CHANNELS] * 4),
    Case("InstanceNormalization", IMAGE, CHANNELS, CHANNELS),
    Case("GroupNormalization", IMAGE, CHANNELS, CHANNELS, num_groups=32),
    Case("LayerNormalization", TOKENS, FEATURES, FEATURES),
    Case("RMSNormalization", TOKENS, FEATURES),
    Case("LpNormalization", TOKENS),
    Case("MeanVarianceNormalization", IMAGE),
    Case("LRN", IMAGE, size=5),
]

MOVEMENT = [
    Case("Reshape", TOKENS, [4, 128, 12, 64]),
    Case("Flatten", IMAGE),
    Case("Squeeze", IMAGE, [0]),
    Case("Unsqueeze", IMAGE, [0]),
    Case("Transpose", floats(512, 768)),
    Case("Transpose of heads", floats(4, 128, 12, 64), perm=[0, 2, 1, 3]),
    Case("Transpose to NHWC", PHOTO, perm=[0, 2, 3, 1]),
    Case("Transpose of bytes", indices(1, 480, 640, 3, below=256, dtype="uint8"), perm=[0, 3, 1, 2]),
    Case("Concat", IMAGE, IMAGE, axis=1),
    Case("Concat of pairs", floats(1 << 17, 1), floats(1 << 17, 1), axis=1),
    Case("Split", TOKENS, axis=2, num_outputs=3, outputs=3),
    Case("Slice", TOKENS, [0], [384], [2]),
    Case("Slice by steps", PHOTO, [0, 0], [480, 640], [2, 3], [2, 2]),
    Case("Expand", floats(4, 1, 1, 128), [4, 12, 128, 128]),
    Case("Tile", floats(128, 768), [2, 2]),
    Case("Pad", IMAGE, [0, 0, 1, 1] * 2),
    Case("Pad by reflection", IMAGE, [0, 0, 1, 1] * 2, mode="reflect"),
    Case("CenterCropPad", PHOTO, [448, 448], axes=[2, 3]),
    Case("DepthToSpace", IMAGE, blocksize=2),
    Case("DepthToSpace as PixelShuffle", IMAGE, blocksize=2, mode="CRD"),
    Case("SpaceToDepth", IMAGE, blocksize=2),
    Case("Trilu", SCORES),
    Case("EyeLike", floats(512, 512)),
    Case("OneHot", indices(512, below=1000), 1000, [0.0, 1.0]),
    Case("ReverseSequence", TOKENS, indices(4, below=128), batch_axis=0, time_axis=1),
    Case("Gather", weights(8000, 768), indices(4, 128, below=8000)),
    Case("Gather of columns", TOKENS, indices(384, below=768), axis=2),
    Case("GatherElements", TOKENS, indices(*TOKENS.shape, below=768), axis=2),
    Case("GatherND", TOKENS, indices(4, 64, 1, below=128), batch_dims=1),
    Case("ScatterElements", TOKENS, indices(4, 128, 64, below=768), floats(4, 128, 64), axis=2, reduction="add"),
    Case("ScatterElements of rows", floats(2000, 64), indices(8000, 64, below=2000), floats(8000, 64), reduction="add"),
    Case("ScatterND", floats(512, 768), np.arange(0, 512, 4)[:, None], floats(128, 768)),
    Case("TensorScatter", floats(1, 8, 512, 64), floats(1, 8, 1, 64), indices(1, below=512)),
    Case("NonZero", FLAGS),
    Case("Compress", floats(8400, 84), indices(8400, below=2, dtype="bool"), axis=0),
    Case("Unique", indices(1 << 15, below=1000), outputs=4),
]

IMAGES = [
    Case("Conv", IMAGE, weights(64, 64, 3, 3), CHANNELS, **PADDED),
    Case("Conv 1x1", IMAGE, weights(128, 64, 1, 1)),
    Case("Conv depthwise", IMAGE, weights(64, 1, 3, 3), group=64, **PADDED),
    Case("ConvTranspose", IMAGE, weights(64, 32, 2, 2), **HALVING),
    Case("DeformConv", floats(1, 64, 28, 28), weights(64, 64, 3, 3), floats(1, 18, 28, 28), **PADDED),
    Case("CausalConvWithState", floats(1, 1024, 128), weights(1024, 1, 4), outputs=2),
    *each_of("MaxPool AveragePool LpPool", IMAGE, **HALVING),
    Case("MaxPool padded", floats(1, 64, 112, 112), strides=[2, 2], **PADDED),
    Case("MaxPool with indices", IMAGE, outputs=2, **HALVING),
    Case("AveragePool padded", IMAGE, **PADDED),
    *each_of("GlobalAveragePool GlobalMaxPool GlobalLpPool", floats(1, 2048, 7, 7), opset=21),
    Case("MaxUnpool", floats(1, 64, 28, 28), np.arange(0, 64 * 56 * 56, 4).reshape(1, 64, 28, 28), **HALVING),
    Case("Col2Im", floats(1, 32 * 9, 56 * 56), [56, 56], [3, 3], pads=[1, 1, 1, 1]),
    Case("Resize nearest", IMAGE, None, [1.0, 1, 2, 2]),
    Case("Resize linear", IMAGE, None, [1.0, 1, 2, 2], mode="linear"),
    Case("Resize cubic", PHOTO, None, None, [1, 3, 224, 224], mode="cubic"),
    Case("Resize with antialiasing", PHOTO, None, None, [1, 3, 224, 224], mode="linear", antialias=1),
    Case("Upsample", IMAGE, [1.0, 1, 2, 2], opset=9),
    Case("GridSample", IMAGE, floats(1, 56, 56, 2, low=-1, high=1)),
    Case("GridSample of a photo", PHOTO, floats(1, 240, 320, 2, low=-1, high=1)),
    Case("AffineGrid", floats(1, 2, 3), [1, 3, 480, 640]),
    Case("RoiAlign", MAP, BOXES, np.zeros(100, int), output_height=7, output_width=7, sampling_ratio=2, opset=21),
    Case("RoiAlign adaptive", MAP, BOXES, np.zeros(100, int), output_height=7, output_width=7, opset=21),
    Case("MaxRoiPool", MAP, np.pad(BOXES, [(0, 0), (1, 0)]), pooled_shape=[7, 7], opset=21),
    Case(
        "NonMaxSuppression", floats(1, 2000, 4, low=0, high=99), floats(1, 8, 2000, low=0, high=1), [50], [0.5], [0.9]
    ),
]

PRODUCTS = [
    Case("MatMul", floats(128, 768), weights(768, 768)),
    Case("Gemm", floats(1, 2048), weights(1000, 2048), weights(1000), transB=1),
    Case("Einsum", floats(12, 128, 64), floats(12, 128, 64), equation="hqd,hkd->hqk"),
    Case("Det", floats(4096, 3, 3)),
    Case("Det of 64x64", floats(16, 64, 64, low=-0.5, high=0.5)),
    Case("Attention", *[floats(1, 12, 128, 64)] * 3, is_causal=1),
    Case("RotaryEmbedding", floats(1, 12, 128, 64), *[weights(512, 32)] * 2, indices(1, 128, below=512)),
    *(
        Case(name, floats(50, 1, 128), *[weights(1, gates * 128, 128)] * 2, hidden_size=128)
        for name, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4))
    ),
]

_A, _B = indices(128, 768, below=256, dtype="uint8"), weights(768, 768, low=-64, high=64, dtype="int8")
_X, _W = indices(*IMAGE.shape, below=256, dtype="uint8"), weights(64, 64, 3, 3, low=-64, high=64, dtype="int8")
QUANTIZATION = [
    Case("QuantizeLinear", TOKENS, SCALE, ZERO, opset=21),
    Case("QuantizeLinear by channel", IMAGE, weights(64, low=0.01, high=0.02), opset=21),
    Case("DequantizeLinear", BYTES, SCALE, ZERO, opset=21),
    Case("DequantizeLinear by blocks", BYTES, weights(4, 128, 24), axis=2, block_size=32, opset=21),
    Case("DynamicQuantizeLinear", TOKENS, outputs=3),
    Case("MatMulInteger", _A, _B, ZERO),
    Case("ConvInteger", _X, _W, ZERO, **PADDED),
    Case("QLinearMatMul", _A, SCALE, ZERO, _B, SCALE, np.int8(0), 1.0, ZERO),
    Case("QLinearConv", _X, SCALE, ZERO, _W, SCALE, np.int8(0), 1.0, ZERO, **PADDED),
]

SIGNALS = [
    Case("DFT", floats(128, 1024, 2)),
    Case("DFT of real numbers", floats(128, 1024, 1), onesided=1),
    Case("DFT of a prime length", floats(32, 1009, 2)),
    Case("DFT of one signal", floats(1, 1 << 16, 2)),
    Case("DFT inverse", floats(128, 513, 2), inverse=1, onesided=1),
    Case("STFT", floats(1, 160000, 1), 128, np.hanning(512)),
    Case("STFT as in Whisper", floats(1, 48000, 1), 160, np.hanning(400)),
]

LEFT_OUT = {
    "ONNX Runtime has no kernel for it": """DequantizePacked Expm1 GeGLU GroupedMatMul ImageDecoder LinearAttention
        Log1p LogCumSumExp Pack SwiGLU Swish Unpack""",
    "its random numbers cannot be checked against another engine's": """Bernoulli Multinomial RandomNormal
        RandomNormalLike RandomUniform RandomUniformLike""",
    "its result is known before the run": """BlackmanWindow Constant ConstantOfShape HammingWindow HannWindow
        MelWeightMatrix Range Shape Size""",
    "its time is that of its body": "If Loop Scan SequenceMap",
    "it takes or gives strings, sequences or optionals": """ConcatFromSequence Optional OptionalGetElement
        OptionalHasElement RegexFullMatch SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert
        SequenceLength SplitToSequence StringConcat StringNormalizer StringSplit TfIdfVectorizer""",
    "it is an old name of ScatterElements": "Scatter",
}

FAMILIES = {
    "element-wise": ELEMENTWISE,
    "reduction": REDUCTIONS,
    "normalization": NORMALIZATIONS,
    "data-movement": MOVEMENT,
    "image": IMAGES,
    "product": PRODUCTS,
    "quantization": QUANTIZATION,
    "signal": SIGNALS,
}
