"""Random graphs are small. With these options, they take the paths that the cpu device keeps for large tensors."""

from sardonyx.backends.cpu.options import ScheduleTuning
from sardonyx.compiler.options import Tuning

AS_LARGE = {
    "tuning": Tuning(
        small_operand_reuse=2,
        large_reduction=8,
        max_column_rows=4,
        banded_reduction=8,
        staged_row=2,
        symbolic_row=2,
        deep_sum=8,
        min_tap_depth=1,
        min_skipping_dilation=2,
        min_skipping_channels=1,
        long_window=1,
        weight_fetch_cost=1,
        transform_cost=0,
        band_bytes=64,
        min_band_tiles=1,
        max_bands=3,
        sparse_row=1,
        sparse_ratio=0,
        large_tensor=2,
    ),
    "schedule_tuning": ScheduleTuning(
        min_task_cycles=10,
        max_task_cycles=2000,
        max_uninterrupted_work=200,
        prefetch_elements=1,
        prefetch_bytes=1,
        prefetch_rows=2,
        rows_at_once=2,
        max_k_block=16,
        many_rows=8,
        min_prefetch_panels=1,
        m_block_work=1,
        min_packed_a=2,
        min_unrolled_rows=200,
    ),
}
