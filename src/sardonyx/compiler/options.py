"""The compiler's settings: what the device can do, tuning thresholds, and what to verify or print."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, TypeAlias

from sardonyx.ir.dtypes import DType

if TYPE_CHECKING:
    from sardonyx.compiler.loop_ir.steps import GemmTypes

#: What a user may ask float32 layers to compute in.
Precision: TypeAlias = Literal["float32", "bfloat16", "int8"]


@dataclass(frozen=True)
class Capabilities:
    """All that lowering knows about a device."""

    #: How many float32 values a vector holds.
    lanes: int
    #: The element types that kernels can load and store.
    element_types: frozenset[DType]
    converts_float16: bool
    #: The element types for which there is a tiled GEMM.
    gemm_types: frozenset[GemmTypes]
    #: If the uint8 x int8 GEMM adds products in int16, and so must go slowly on large weights: how many columns of B
    #: it takes at once. Otherwise 0.
    saturating_panel: int
    #: Whether a GEMM with block-quantized weights is faster if its activations are int8.
    quantizes_activations: bool
    #: The longest axis that the top-k kernel takes.
    longest_top_k: int


@dataclass(frozen=True)
class Tuning:
    """Thresholds between equally correct ways to compile something. Tests lower them to reach every way."""

    # Element-wise operators and reductions
    #: A broadcast operand whose elements are each read this often is worth copying into a better layout.
    small_operand_reuse: int = 64
    #: A reduction of more elements is split into two stages.
    large_reduction: int = 1 << 16
    #: The most rows in one stage of a column reduction. With more, a row's cache lines are evicted before they are
    #: reused.
    max_column_rows: int = 256
    #: From this many elements on, even a single long axis is cut into bands for that.
    banded_reduction: int = 1 << 20
    #: If both rows and columns are reduced, and rows are shorter than this, the columns are reduced first.
    short_row: int = 40
    #: A matrix that is reduced to a scalar is first reduced along its rows, if they are at least this long.
    staged_row: int = 16
    #: The same for a tensor of unknown size, whose rows may span several axes.
    symbolic_row: int = 128

    # GEMM and convolution
    #: The least N for a GEMM. With fewer columns a tile would be mostly padding, and a plain loop is faster.
    min_gemm_columns: int = 4
    #: From this many multiply-adds on, a float64 GEMM, which has no tiled kernel, falls back to NumPy's BLAS.
    float64_blas_work: int = 1 << 22
    #: A contraction that is a plain loop, with a larger K that spans several axes, is split into two stages.
    deep_sum: int = 512
    #: With fewer output channels, a convolution moves the taps of its last axis from K to N, to fill its tiles,
    #: provided that K stays at least `min_tap_depth`.
    few_outputs: int = 6
    min_tap_depth: int = 32
    #: With fewer output channels a transposed convolution computes the phases of its last axis together.
    narrow_phase: int = 16
    #: From this dilation and so many input channels on, a convolution may skip the taps that lie in its padding.
    #: It does if at most this share of them lie inside: where it would be direct, and where it would be Winograd's.
    min_skipping_dilation: int = 4
    min_skipping_channels: int = 128
    max_shares_inside: tuple[float, float] = (0.85, 0.5)
    #: A pooling window that is at least this many strides long is reduced one axis at a time.
    long_window: int = 4

    #: Where the GEMM of bytes can saturate, it is slower on the rows of B that would make it do so. If a greater share
    #: of them would, A is widened to int16.
    max_saturating_share: float = 0.12

    #: From this M on, block-quantized weights are decoded once for a task, and not in every tile.
    min_decoded_rows: int = 16

    # Winograd's method
    #: Costs in multiply-adds: of loading a weight, of transforming an element, and of transforming a trained weight.
    weight_fetch_cost: int = 20
    transform_cost: int = 22
    weight_transform_cost: int = 56
    #: An image is cut into bands of this many bytes. Each reads all the weights again, so it needs enough tiles.
    band_bytes: int = 2 << 20
    min_band_tiles: int = 96
    #: Each band is compiled by itself. So there are more than `cheap_bands` only to keep them within `max_band_bytes`.
    cheap_bands: int = 8
    max_band_bytes: int = 6 << 20
    max_bands: int = 24

    # Attention
    #: With fewer queries, each is multiplied by the keys alone, and threads split the keys.
    min_tiled_queries: int = 4
    #: Keys and values are first gathered by head for this many queries, or if their rows are a multiple of this apart.
    min_copied_queries: int = 256
    aliasing_stride: int = 1024

    # Scatters
    #: A scatter is sparse if it writes rows of this length into data that is so many times larger than its updates.
    sparse_row: int = 16
    sparse_ratio: int = 4

    # Fusion and rematerialization
    #: The most operations in a fused loop. This bounds a kernel's compile time and register pressure.
    max_fused_operations: int = 96
    #: A task may take whole rows of a GEMM, and so read all of B, if B has at most so many elements.
    small_weights: int = 1 << 17
    #: The most operations in a value that is rematerialized in the backward pass, and in one that is inlined into
    #: readers.
    max_recomputed_operations: int = 24
    max_inlined_operations: int = 8
    #: A step is narrowed to the rows that are read if they are at most this share of all.
    max_live_share: float = 0.75
    #: A tensor with fewer elements stays in a core's own caches, where storing it costs less than computing it twice.
    large_tensor: int = 1 << 16


@dataclass(frozen=True, kw_only=True)
class Options:
    """Settings for people who work on the compiler. A back end may add its own in a subclass."""

    tuning: Tuning = field(default_factory=Tuning)
    #: Whether the loop IR is verified after each pass.
    verify: bool = field(default_factory=lambda: os.environ.get("SARDONYX_VERIFY") == "1")
    #: The stages after which the IR is printed, separated by commas, or "all".
    dump: str = field(default_factory=lambda: os.environ.get("SARDONYX_DUMP", ""))
    #: Whether artifacts are looked up in the cache on disk, and saved there.
    cache: bool = True
