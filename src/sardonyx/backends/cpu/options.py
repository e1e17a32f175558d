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
    #: The least work that is worth a task on another thread, which must first load the data from this one's cache.
    min_task_cycles: int = 20_000
    #: A run can be stopped between two tasks, so none should take many more cycles than this.
    max_task_cycles: int = 1_000_000
    #: Several tasks for each thread balance the load if one thread is slow or starts late.
    tasks_per_thread: int = 8
    #: A loop whose smallest possible task has more operations than this polls for a time limit or Ctrl-C by itself.
    max_uninterrupted_work: int = 1 << 22

    # Loops
    #: A column reduction prefetches if it has at least this many elements, and this many rows.
    prefetch_elements: int = 1 << 17
    prefetch_rows: int = 40
    #: A small window, or one of Winograd's transforms, prefetches a buffer of at least this size.
    prefetch_bytes: int = 256 << 10
    #: A shorter row gets a tail vector of its exact length. A mask would be slow, and the tail is much of the work.
    short_row: int = 48
    #: How many rows of a sum of products share their loads.
    rows_at_once: int = 4
    #: If its windows overlap and its body costs no more than this, it takes more rows, each one vector wide.
    max_tall_tile_cost: int = 24
    #: The costliest loop body that takes four vectors at a time, to hide its latency. Costlier ones would spill.
    max_wide_loop_cost: int = 40
    #: The costliest loop body that transposes in registers. That replicates the body, and costlier ones gain little.
    max_transposing_cost: int = 48
    #: The most columns in a task with a transposed operand, so that its cache lines are still there for the next row.
    transposing_columns: int = 128

    # GEMM
    #: The longest K block (KC). Shorter ones load and store C more often, and longer ones gain nothing.
    max_k_block: int = 512
    #: From this M on, B is the operand that stays in cache, rather than A. If tasks pack B, half this M is enough.
    many_rows: int = 400
    #: Threads split M, and each reads all of B, if each gets so many rows and B is at most so many times A and C.
    min_rows_per_thread: int = 48
    max_shared_b: int = 3
    #: With fewer panels in a task, there is too little time to prefetch the next rows of A.
    min_prefetch_panels: int = 3
    #: An M block is so high that its tiles times its K reach `m_block_work`, which amortizes the calls, unless its part
    #: of C would then exceed `m_block_bytes`.
    m_block_work: int = 1024
    m_block_bytes: int = 16 << 10
    #: A transposed A is worth packing if M and N are at least this large.
    min_packed_a: int = 128
    #: From this N on, counted over all batches, tasks pack B themselves however large K is.
    many_columns: int = 384
    #: A contiguous segment of K of at most this length, as in a network's first convolution, is unrolled completely, if
    #: K has several segments or there are at least `min_unrolled_rows` rows.
    short_k: int = 12
    min_unrolled_rows: int = 8192

    # Scans
    #: The most parts that a batch is split into for threads. Each part adds compile time.
    max_scan_parts: int = 8
    #: With this many rows in a part, arithmetic hides the loading of weights that are too large for a core's cache.
    enough_scan_rows: int = 8


@dataclass(frozen=True, kw_only=True)
class CpuOptions(Options):
    target: Target = field(default_factory=chosen_target)
    #: The most threads to use.
    cores: int = field(default_factory=available_cores)
    schedule_tuning: ScheduleTuning = field(default_factory=ScheduleTuning)
