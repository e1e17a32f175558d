"""The cpu device's own options: the processor to compile for, and the thresholds of its schedules."""

from __future__ import annotations

from dataclasses import dataclass, field

from sardonyx.backends.cpu.target import Target, chosen_target
from sardonyx.compiler.options import Options
from sardonyx.host import available_cores


@dataclass(frozen=True)
class ScheduleTuning:
    """Thresholds between equally correct schedules. Tests lower them to reach every one."""

    # Tasks
    #: Cycles of work that are worth handing to another thread, which must first fetch the data from this one's cache.
    min_task_cycles: int = 20_000
    #: A run can be stopped between two tasks, so none should take many more cycles than this.
    max_task_cycles: int = 1_000_000
    #: More tasks than threads even out what a slow or late thread would cost.
    tasks_per_thread: int = 8
    #: A loop that cannot be cut into tasks of fewer operations looks by itself whether it should stop.
    max_uninterrupted_work: int = 1 << 22

    # Loops
    #: A column reduction prefetches if its loop has so many elements, and walks down at least so many rows.
    prefetch_elements: int = 1 << 17
    prefetch_rows: int = 40
    #: In a shorter row the tail is much of the work, so it gets a vector of its exact length, and no slow mask.
    short_row: int = 48
    #: How many rows of a sum of products share their loads.
    rows_at_once: int = 4
    #: A loop that costs more gains little from transposing in registers, for which its code is repeated.
    max_transposing_cost: int = 48
    #: Columns of a task with a transposed operand, so that its cache lines are still there for the next row.
    transposing_columns: int = 128

    # GEMM
    #: The most of K in a block. Smaller blocks load and store C more often, and larger ones gain nothing.
    max_k_block: int = 512
    #: From this M, a block of B is used often enough to be what stays in cache. Half as much does if tasks pack B.
    many_rows: int = 400
    #: With fewer panels, an M block of A cannot be prefetched in the time that the one before it takes.
    min_prefetch_panels: int = 3
    #: An M block has this many tiles times K, so that calls cost little, unless its part of C would outgrow the bytes.
    m_block_work: int = 1024
    m_block_bytes: int = 16 << 10
    #: A transposed A is worth packing if M and N are at least this large.
    min_packed_a: int = 128
    #: With this N, tasks pack B themselves however large K is.
    many_columns: int = 384
    #: A contiguous piece of K this short is unrolled, as in a network's first convolution, if M is large enough.
    short_k: int = 12
    min_unrolled_rows: int = 8192

    # Scans
    #: Each part of a batch that gets a thread of its own takes time to compile.
    max_scan_parts: int = 8
    #: With so many rows, arithmetic hides the fetching of weights that are too large for a core's cache.
    enough_scan_rows: int = 8


@dataclass(frozen=True, kw_only=True)
class CpuOptions(Options):
    target: Target = field(default_factory=chosen_target)
    #: The most threads to use.
    cores: int = field(default_factory=available_cores)
    schedule_tuning: ScheduleTuning = field(default_factory=ScheduleTuning)
