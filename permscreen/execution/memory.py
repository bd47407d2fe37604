"""How the memory of a job is divided. The sizes are rounded up from `benchmarks.scale`."""

from dataclasses import dataclass

import psutil

from permscreen.execution.context import RunContext
from permscreen.execution.spill import PairArrayAllocator
from permscreen.kernels.centered_design import STORED_DRAWS
from permscreen.screen.analysis import Analysis
from permscreen.screen.methods.centered import MAX_STORED_PAIRS

LIBRARY_BYTES = 200 * 10**6
"""Kernels and the libraries that are loaded after planning."""
PROCESS_BYTES = 350 * 10**6
PLANNED_PAIR_BYTES = 20
STORED_PAIR_BYTES = 130
"""For each pair of the plan: its rows in the store and in the output tables. They go to disk if they do not fit."""
WORKING_PAIR_BYTES = 60
"""For each pair of the job: the temporary arrays of the weights and of BH, which exist only between rounds."""
SAMPLE_BYTES = 100
"""For each sample: in the set-up that threads share, and again in each thread."""
COVARIATE_BYTES = 24
RECOMBINATION_BYTES = 2**16
"""For each stored pair of a thread."""
SHUFFLE_ROW_BYTES = 2 * STORED_DRAWS
SLOT_BYTES = STORED_DRAWS // 8 + 64
MIN_RESPONSE_BYTES = 50 * 10**6
MAX_STORE_FRACTION = 0.4
"""Of the job's memory. A larger store is kept on disk."""
USABLE_FRACTION = 0.8
"""Of the remaining memory. The rest is left for fragmentation."""


@dataclass(frozen=True)
class MemoryBudget:
    jobs: int
    """As many of the requested jobs as fit."""
    response_bytes: int
    """For the responses. What exceeds this is read from disk."""
    required_bytes: int
    """What the job needs in all, however little of the responses it holds."""


def is_store_on_disk(context: RunContext) -> bool:
    """Return whether the per-pair results would take too much of the job's memory."""
    pair_count = len(context.plan.pairs) + context.plan.design.unlisted_pair_count
    return pair_count * STORED_PAIR_BYTES > MAX_STORE_FRACTION * context.resources.memory


def estimate_unlisted_pair_bytes(context: RunContext) -> int:
    """Return the memory that a run would need for the pairs that a sampled plan does not list."""
    pair_bytes = PLANNED_PAIR_BYTES + WORKING_PAIR_BYTES + (0 if is_store_on_disk(context) else STORED_PAIR_BYTES)
    return context.plan.design.unlisted_pair_count * pair_bytes


def create_pair_allocator(context: RunContext) -> PairArrayAllocator:
    """Return the allocator of the job's per-pair arrays."""
    return PairArrayAllocator(context.work_directory if is_store_on_disk(context) else None)


def allocate_memory_budget(context: RunContext, pair_count: int, *, uses_processes: bool = False) -> MemoryBudget:
    """Return the budget for work on `pair_count` pairs, given what this process already holds."""
    allowed = context.resources.memory
    analyses = [subset.analysis for subset in context.plan.subsets]
    is_centered = context.config.test.exposure_fit == "strata"
    analysis_bytes = max(_estimate_analysis_bytes(analysis, is_centered=is_centered) for analysis in analyses)
    shared = psutil.Process().memory_info().rss + LIBRARY_BYTES + analysis_bytes + MIN_RESPONSE_BYTES
    if is_centered:
        shared += SLOT_BYTES * sum(len(exposure.treated) for analysis in analyses for exposure in analysis.exposures)
    if not is_store_on_disk(context):
        shared += len(context.plan.pairs) * STORED_PAIR_BYTES
    job_bytes = PROCESS_BYTES + 2 * analysis_bytes if uses_processes else analysis_bytes
    jobs = max(min(context.resources.jobs, (allowed - shared) // job_bytes), 1)
    required = shared + max(jobs * job_bytes, pair_count * WORKING_PAIR_BYTES)
    return MemoryBudget(jobs, MIN_RESPONSE_BYTES + int(max(allowed - required, 0) * USABLE_FRACTION), required)


def _estimate_analysis_bytes(analysis: Analysis, *, is_centered: bool) -> int:
    byte_count = analysis.sample_count * (SAMPLE_BYTES + COVARIATE_BYTES * analysis.z.shape[1])
    if is_centered:
        max_treated = max((len(exposure.treated) for exposure in analysis.exposures), default=0)
        row_count = min(2 * (max_treated + int(analysis.strata.max())), analysis.sample_count)
        byte_count += SHUFFLE_ROW_BYTES * row_count + RECOMBINATION_BYTES * min(
            len(analysis.exposures), MAX_STORED_PAIRS
        )
    return byte_count
