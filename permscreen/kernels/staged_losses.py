"""Loss counting for two stages of draws, each of which is a valid permutation test.

The first `DIRECT_DRAWS` draws are permutations within strata. A test with a higher limit that has not stopped by then
counts again from 1, on *recombined* draws: each stratum group independently takes one of its direct draws or its
observed arrangement, with equal probability. Under the null hypothesis those arrangements are exchangeable, so the
observed data is one more uniform draw from their combinations.

K is the larger of the two stages' loss counts. The stopping time is therefore at most that of either stage, and
h / t_h remains a valid p-value.
"""

import numpy as np
from numpy.typing import NDArray

from permscreen.kernels.centered_design import CHUNK_DRAWS, STORED_DRAWS
from permscreen.kernels.jit import jit_inline, jit_kernel, jit_no_alloc
from permscreen.kernels.losses import PermutationState

DIRECT_DRAWS = STORED_DRAWS - 1
"""The last stored draw is replaced by the observed arrangement, so that a stratum group has a power of 2 of them."""


@jit_inline
def _count_bits(bits: int) -> int:
    """Return the number of set bits among the low 32."""
    bits -= (bits >> 1) & 0x55555555
    bits = (bits & 0x33333333) + ((bits >> 2) & 0x33333333)
    return (((bits + (bits >> 4)) & 0x0F0F0F0F) * 0x01010101 >> 24) & 0xFF


@jit_no_alloc
def start_stage(state: PermutationState, entry: int, is_recombined: bool) -> None:
    """Reset the counts of `entry`. The recombined stage keeps the loss times of the direct one."""
    state.draws[entry] = 0
    state.left[entry] = 0
    state.right[entry] = 0
    if not is_recombined:
        for loss in range(state.loss_times.shape[1]):
            state.loss_times[entry, loss] = 0


@jit_inline
def has_stopped(state: PermutationState, entry: int) -> bool:
    """Return whether `entry` has its h-th loss."""
    return state.loss_times.shape[1] > 0 and state.loss_times[entry, -1] > 0


@jit_no_alloc
def add_losses(state: PermutationState, entry: int, left: int, right: int, count: int, is_recombined: bool) -> None:
    """Add the next `count` draws of the stage, at most `CHUNK_DRAWS`. Bit i of `left` is a left-tail loss of draw i."""
    left &= (1 << count) - 1
    right &= (1 << count) - 1
    max_losses = state.loss_times.shape[1]
    loss_count = min(state.left[entry], state.right[entry])
    left_total = state.left[entry] + _count_bits(left)
    right_total = state.right[entry] + _count_bits(right)
    earliest_time = DIRECT_DRAWS + 1 if is_recombined else 1
    left_count = state.left[entry]
    right_count = state.right[entry]
    draw = 0
    while loss_count < min(left_total, right_total, max_losses):
        left_count += left >> draw & 1
        right_count += right >> draw & 1
        draw += 1
        if min(left_count, right_count) > loss_count:
            if state.loss_times[entry, loss_count] == 0:
                state.loss_times[entry, loss_count] = max(state.draws[entry] + draw, earliest_time)
            loss_count += 1
    state.draws[entry] += count
    state.left[entry] = left_total
    state.right[entry] = right_total


@jit_no_alloc
def finish_counting(state: PermutationState, entry: int) -> None:
    """Set the draws of `entry` to its stopping time if it has one, and the counts of both tails to K."""
    if state.loss_times.shape[1]:
        loss_count = 0
        for time in state.loss_times[entry]:
            loss_count += time > 0
        state.left[entry] = loss_count
        state.right[entry] = loss_count
    if has_stopped(state, entry):
        state.draws[entry] = state.loss_times[entry, -1]


@jit_inline
def count_stored_values(limit: int) -> int:
    """Return the number of draws of both stages that a test with `limit` may use."""
    return limit + DIRECT_DRAWS if limit > DIRECT_DRAWS else limit


@jit_kernel
def count_flagged_losses(state: PermutationState, entry: int, is_loss: NDArray[np.bool_]) -> None:
    """Count the losses of `entry` from flags of shape (2, draws): two statistics over direct, then recombined draws."""
    for stage in range(2):
        flags = is_loss[:, DIRECT_DRAWS:] if stage else is_loss[:, :DIRECT_DRAWS]
        if stage and (has_stopped(state, entry) or flags.shape[1] == 0):
            break
        start_stage(state, entry, stage > 0)
        while state.draws[entry] < flags.shape[1] and not has_stopped(state, entry):
            count = min(CHUNK_DRAWS, flags.shape[1] - state.draws[entry])
            left = np.int64(0)
            right = np.int64(0)
            for draw in range(count):
                left |= np.int64(flags[0, state.draws[entry] + draw]) << draw
                right |= np.int64(flags[1, state.draws[entry] + draw]) << draw
            add_losses(state, entry, left, right, count, stage > 0)
    finish_counting(state, entry)
