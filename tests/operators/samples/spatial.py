import numpy as np

from tests.operators.sample import Draw, Fixed, Sample, fixed

draw = Draw(20)
floats = draw.floats


def weights(*shape):
    return Fixed(floats(*shape, low=-0.5, high=0.5))


def distinct(*shape):
    """Elements so far apart that no small step changes which is the greatest."""
    count = int(np.prod(shape))
    return (draw.generator.permutation(count).reshape(shape) * 4 / count - 2).astype(np.float32)


def sample(op_type, *inputs, opset=22, outputs=1, **attributes):
    return Sample(op_type, list(inputs), attributes, opset, outputs)


def scaled(x, scales, **attributes):
    return sample("Resize", x, None, fixed(scales, np.float32), **attributes)


def sized(x, sizes, roi=None, **attributes):
    return sample("Resize", x, None if roi is None else fixed(roi, np.float32), None, fixed(sizes), **attributes)


def transforming(mode):
    return {"coordinate_transformation_mode": mode}


def grid(*shape):
    return floats(*shape, low=-1.6, high=1.6)


CONVOLUTION = [
    sample("Conv", floats(2, 3, 7, 9), weights(19, 3, 3, 3), weights(19), pads=[1, 1, 1, 1], opset=11),
    sample("Conv", floats(2, 5, 3, 7), weights(3, 5, 1, 1), strides=[2, 1], opset=1),
    sample(
        "Conv", floats(2, 4, 9, 8), floats(6, 2, 3, 2), floats(6), group=2, strides=[2, 3], dilations=[1, 2],
        pads=[0, 1, 2, 0],
    ),
    sample("Conv", floats(1, 3, 8, 7), weights(6, 1, 3, 2), group=3, strides=[2, 2], auto_pad="SAME_LOWER"),
    sample("Conv", floats(2, 5, 6, 7), weights(5, 1, 3, 3), weights(5), group=5, pads=[1, 1, 1, 1]),
    sample("Conv", floats(3, 2, 11), floats(4, 2, 4), strides=[3], auto_pad="SAME_UPPER", kernel_shape=[4]),
    sample("Conv", floats(1, 2, 4, 5, 6), weights(3, 2, 2, 3, 1), auto_pad="VALID", dilations=[2, 1, 1]),
    sample("Conv", floats(0, 2, 5), weights(3, 2, 2)),
    sample("ConvTranspose", floats(2, 3, 4, 5), weights(3, 5, 2, 2), weights(5), strides=[2, 2], opset=11),
    sample(
        "ConvTranspose", floats(2, 4, 3, 5), floats(4, 3, 3, 2), floats(6), group=2, strides=[2, 3], dilations=[2, 1],
        pads=[1, 0, 0, 2], output_padding=[1, 1],
    ),
    sample("ConvTranspose", floats(1, 3, 5), weights(3, 1, 5), group=3, strides=[2], auto_pad="SAME_UPPER"),
    sample("ConvTranspose", floats(1, 2, 3, 4), weights(2, 3, 3, 4), strides=[3, 2], output_shape=[10, 7]),
    sample("ConvTranspose", floats(1, 2, 2, 3, 4), weights(2, 1, 2, 3, 2), auto_pad="SAME_LOWER"),
    sample("DeformConv", floats(2, 2, 4, 5), floats(3, 2, 2, 3), floats(2, 12, 3, 3)),
    sample(
        "DeformConv", floats(1, 6, 5, 4), weights(4, 3, 2, 2), floats(1, 24, 3, 3), floats(4), floats(1, 12, 3, 3),
        group=2, offset_group=3, strides=[2, 1], dilations=[1, 2], pads=[1, 0, 0, 1], opset=19,
    ),
    sample("CausalConvWithState", floats(2, 3, 5), weights(3, 1, 4), opset=27, outputs=2),
    sample(
        "CausalConvWithState", floats(2, 5, 1), floats(5, 1, 4), floats(5), floats(2, 5, 3), activation="silu",
        opset=27, outputs=2,
    ),
]  # fmt: skip

POOLING = [
    sample("MaxPool", distinct(2, 3, 7, 9), kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], opset=12),
    sample("MaxPool", distinct(1, 2, 5, 6), kernel_shape=[2, 2], strides=[2, 2], opset=1),
    sample("MaxPool", distinct(1, 2, 9, 7), kernel_shape=[2, 3], strides=[3, 2], dilations=[2, 1], ceil_mode=1),
    sample("MaxPool", distinct(2, 2, 4, 5), kernel_shape=[3, 2], pads=[1, 0, 2, 1], storage_order=1, outputs=2),
    sample("MaxPool", distinct(1, 2, 3, 4, 5), kernel_shape=[2, 3, 2], strides=[2, 2, 1], auto_pad="SAME_LOWER"),
    sample("MaxPool", distinct(1, 2, 8, 7), kernel_shape=[6, 5], pads=[2, 1, 0, 2]),
    sample("MaxPool", draw.integers(2, 3, 11, high=0, dtype=np.int8), kernel_shape=[3], pads=[1, 2]),
    sample("AveragePool", floats(2, 3, 6, 7), kernel_shape=[2, 2], strides=[2, 2], opset=7),
    sample("AveragePool", floats(1, 3, 7, 6), kernel_shape=[3, 2], pads=[1, 0, 2, 1], strides=[2, 1]),
    sample(
        "AveragePool", floats(1, 2, 6, 5), kernel_shape=[3, 3], strides=[2, 3], pads=[1, 1, 1, 1], ceil_mode=1,
        count_include_pad=1,
    ),
    sample("AveragePool", floats(2, 3, 10), kernel_shape=[3], strides=[2], dilations=[2], ceil_mode=1),
    sample("AveragePool", floats(1, 2, 3, 4, 5), kernel_shape=[2, 3, 2], strides=[1, 2, 2], auto_pad="SAME_UPPER"),
    sample("LpPool", floats(2, 3, 5, 7), kernel_shape=[2, 3], strides=[2, 2], pads=[1, 0, 0, 1], opset=2),
    sample("LpPool", floats(1, 2, 10), kernel_shape=[3], strides=[2], dilations=[2], ceil_mode=1, p=3),
    sample("LpPool", floats(1, 2, 5, 4), kernel_shape=[2, 3], strides=[2, 2], auto_pad="SAME_LOWER", p=1),
    sample("GlobalAveragePool", floats(2, 19, 3, 5)),
    sample("GlobalAveragePool", floats(2, 3, 7), opset=1),
    sample("GlobalMaxPool", distinct(2, 3, 2, 4, 5)),
    sample("GlobalLpPool", floats(2, 3, 4, 5), p=3, opset=2),
    sample("MaxUnpool", floats(1, 2, 3), np.array([[[1, 2, 5], [6, 9, 10]]]), kernel_shape=[2], strides=[2]),
    sample(
        "MaxUnpool", floats(1, 1, 2, 2), np.array([[[[0, 3], [11, 17]]]]), fixed([1, 1, 4, 5]), kernel_shape=[2, 2],
        strides=[2, 2], opset=9,
    ),
    sample("Col2Im", floats(2, 12, 12), fixed([4, 6]), fixed([2, 3])),
    sample(
        "Col2Im", floats(1, 8, 9), np.array([5, 4]), np.array([2, 2]), strides=[2, 1], dilations=[1, 2],
        pads=[1, 0, 0, 1],
    ),
    sample("LRN", floats(2, 7, 3, 4), size=3, alpha=1.5, beta=0.6, bias=2.0),
    sample("LRN", floats(3, 2, 1, 5), size=5, opset=1),
]  # fmt: skip

RESIZING = [
    scaled(floats(2, 3, 4, 5), [1, 1, 2, 3], nearest_mode="floor", **transforming("asymmetric")),
    scaled(draw.integers(3, 10, dtype=np.int32), [1.5, 0.7], nearest_mode="round_prefer_ceil"),
    sized(floats(1, 2, 5, 7), [1, 2, 8, 3], nearest_mode="ceil", **transforming("align_corners"), opset=13),
    scaled(floats(2, 3, 4, 5), [1, 1, 2, 1.5], mode="linear"),
    sized(floats(1, 2, 5, 7), [1, 2, 1, 11], mode="linear", **transforming("pytorch_half_pixel")),
    scaled(floats(1, 2, 5, 7), [0.6, 2.3], mode="linear", axes=[3, 2], **transforming("half_pixel_symmetric")),
    sized(floats(1, 2, 5, 7), [1, 2, 9, 4], mode="cubic", cubic_coeff_a=-0.5, exclude_outside=1),
    scaled(floats(1, 2, 9, 11), [1, 1, 0.5, 0.3], mode="linear", antialias=1),
    sized(floats(1, 1, 9, 13), [5, 5], mode="cubic", antialias=1, axes=[2, 3], keep_aspect_ratio_policy="not_larger"),
    sized(
        floats(1, 2, 5, 7), [1, 2, 4, 6], [0, 0, 0.2, -0.3, 1, 1, 1.3, 0.9], mode="linear", extrapolation_value=7.0,
        **transforming("tf_crop_and_resize"),
    ),
    sample("Resize", floats(1, 2, 3, 5), None, None, np.array([1, 2, 7, 4]), mode="linear"),
    sample(
        "Resize", floats(1, 2, 3, 5), fixed([], np.float32), fixed([], np.float32), fixed([1, 2, 7, 4]), opset=11,
        nearest_mode="floor", **transforming("tf_half_pixel_for_nn"),
    ),
    sample("Resize", floats(1, 2, 10, 3), fixed([1, 1, 0.7, 1.7], np.float32), opset=10),
    sample("Resize", floats(1, 2, 4, 3), fixed([1, 1, 0.5, 2], np.float32), mode="linear", opset=10),
    sample("Upsample", floats(1, 2, 3, 5), scales=[1.0, 1.0, 2.0, 1.5], opset=7),
    sample("Upsample", floats(1, 2, 3, 5), fixed([1, 1, 3, 2], np.float32), mode="linear", opset=9),
]  # fmt: skip

WARPING = [
    sample("GridSample", floats(2, 3, 4, 5), grid(2, 3, 7, 2)),
    sample("GridSample", floats(1, 2, 4, 5), grid(1, 3, 2, 2), mode="bilinear", padding_mode="border", opset=16),
    sample("GridSample", floats(1, 2, 4, 5), grid(1, 3, 5, 2), mode="cubic", padding_mode="reflection"),
    sample("GridSample", floats(1, 2, 4, 5), grid(1, 3, 5, 2), mode="nearest", align_corners=1),
    sample("GridSample", floats(2, 1, 3, 4, 5), grid(2, 2, 1, 3, 3), padding_mode="reflection", align_corners=1),
    sample("AffineGrid", floats(2, 2, 3), fixed([2, 3, 4, 5])),
    sample("AffineGrid", floats(1, 3, 4), fixed([1, 1, 2, 3, 5]), align_corners=1, opset=20),
]

REGIONS = np.array([[0.3, 1.1, 5.2, 4.4], [-2.6, 2.37, 3.1, 8.71], [2.2, 1.4, 2.6, 1.9]], np.float32)
IMAGES = np.array([1, 0, 1])
BINS = {"output_height": 2, "output_width": 3}
BOXES = floats(2, 19, 4, low=0.5)

DETECTION = [
    sample("RoiAlign", floats(2, 3, 6, 7), REGIONS, IMAGES, **BINS, opset=16),
    sample("RoiAlign", floats(2, 3, 6, 7), REGIONS, IMAGES, **BINS, sampling_ratio=2, spatial_scale=0.5, opset=10),
    sample("RoiAlign", floats(2, 2, 6, 7), REGIONS, IMAGES, **BINS, mode="max", opset=16),
    sample(
        "MaxRoiPool", distinct(2, 3, 6, 7), Fixed(np.column_stack([IMAGES, REGIONS]).astype(np.float32)),
        pooled_shape=[2, 3], spatial_scale=0.9, opset=1,
    ),
    sample("NonMaxSuppression", BOXES, floats(2, 3, 19), fixed([5]), fixed([0.2], np.float32), opset=11),
    sample(
        "NonMaxSuppression", BOXES, floats(2, 3, 19), fixed([19]), fixed([0.4], np.float32), fixed([0.5], np.float32),
        center_point_box=1, opset=10,
    ),
    sample("NonMaxSuppression", BOXES, floats(2, 3, 19), opset=11),
]  # fmt: skip

SAMPLES = [*CONVOLUTION, *POOLING, *RESIZING, *WARPING, *DETECTION]
