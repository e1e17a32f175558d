"""What the compiler is told from outside: what the device can do, its thresholds, and what to check or print."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

from sardonyx.ir.dtypes import DType


@dataclass(frozen=True)
class Capabilities:
    """All that lowering knows about a device."""

    #: How many float32 values a vector holds.
    lanes: int
    #: The element types that kernels can load and store.
    element_types: frozenset[DType]
    converts_float16: bool
    #: Whether there is a GEMM of bytes, and whether it adds neighbouring products in int16, which can saturate.
    has_byte_gemm: bool
    byte_gemm_saturates: bool
    #: The longest axis that the top-k kernel takes.
    longest_top_k: int


@dataclass(frozen=True)
class Tuning:
    """Thresholds between equally correct ways to compile something. Tests lower them to reach every way."""

    # Element-wise operators and reductions
    #: An operand whose elements are each read this often is worth copying into a better layout.
    small_operand_reuse: int = 64
    #: A reduction of more elements goes in two stages.
    large_reduction: int = 1 << 16
    #: Rows that a column sum can walk down before the lines that it started on have left the cache.
    max_column_rows: int = 256
    #: Rows shorter than the first are reduced after the columns. Rows of the second length make a stage of their own.
    short_row: int = 40
    staged_row: int = 16

    # GEMM and convolution
    #: With fewer columns a tile would be mostly padding, and a plain loop is faster.
    min_gemm_columns: int = 4
    #: Multiply-adds from which a float64 product, which has no tiled kernel, is left to NumPy's BLAS.
    float64_blas_work: int = 1 << 22
    #: An untiled sum of more products, over several axes, goes in two stages.
    deep_sum: int = 512
    #: With fewer output channels each tap gets columns of its own, if K stays at least `min_tap_depth`.
    few_outputs: int = 6
    min_tap_depth: int = 32
    #: With fewer output channels a transposed convolution computes the phases of its last axis together.
    narrow_phase: int = 16
    #: A pooling window that spans so many strides is reduced one axis at a time.
    long_window: int = 4

    # Winograd's method
    #: Costs in multiply-adds: of fetching a weight, of transforming an element, and of transforming a trained weight.
    weight_fetch_cost: int = 20
    transform_cost: int = 22
    weight_transform_cost: int = 56
    #: An image is cut into bands of this many bytes. Each reads all the weights again, so it needs enough tiles.
    band_bytes: int = 2 << 20
    min_band_tiles: int = 96
    max_bands: int = 8

    # Scatters
    #: A scatter is sparse if it writes rows of this length into data that is so many times larger than its updates.
    sparse_row: int = 16
    sparse_ratio: int = 4

    # Fusion and rematerialization
    #: Bounds the time to compile one kernel, and the registers that it needs.
    max_fused_operations: int = 96
    #: A task may take whole rows of a GEMM, and so read all of B, if B has at most so many elements.
    small_weights: int = 1 << 17
    #: The operations of a value that is recomputed in the backward pass, and of one that is inlined into its readers.
    max_recomputed_operations: int = 24
    max_inlined_operations: int = 8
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
