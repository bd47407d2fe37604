"""Counting losses: draws of the statistic that are at least as extreme as the observed one."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from permscreen.kernels.jit import jit_inline, jit_kernel
from permscreen.kernels.status_codes import TESTED

BOTH, LEFT, RIGHT, ABSOLUTE = range(4)
SIDES = {"both": BOTH, "left": LEFT, "right": RIGHT, "absolute": ABSOLUTE}

TIE_TOLERANCE = 2e-5
"""Equal statistics differ by float32 rounding when summed in another order. Ties are losses, which only raises p."""


class PermutationState(NamedTuple):
    """The progress of some pairs, one entry each. A pair can be resumed from its entry alone."""

    status: NDArray[np.uint8]
    statistic: NDArray[np.float64]
    draws: NDArray[np.int64]
    """t: the draws counted so far. It stays at t_h once the pair has stopped."""
    left: NDArray[np.int64]
    right: NDArray[np.int64]
    """Losses in each tail. K is the smaller; a one-sided test counts its losses in both."""
    loss_times: NDArray[np.int64]
    """(pairs, h): the t at which K reached 1, 2, ..., h, or 0. With no columns, pairs never stop."""


def create_permutation_state(pair_count: int, max_losses: int) -> PermutationState:
    """Return the state of pairs with no draws, which stop at loss number `max_losses`, or never if that is 0."""
    return PermutationState(
        status=np.zeros(pair_count, np.uint8),
        statistic=np.full(pair_count, np.nan),
        draws=np.zeros(pair_count, np.int64),
        left=np.zeros(pair_count, np.int64),
        right=np.zeros(pair_count, np.int64),
        loss_times=np.zeros((pair_count, max_losses), np.int64),
    )


@jit_kernel
def is_running(state: PermutationState, pair: int, limit: int) -> bool:
    """Return whether `pair` is tested, has not stopped, and has fewer than `limit` draws."""
    max_losses = state.loss_times.shape[1]
    has_stopped = max_losses > 0 and min(state.left[pair], state.right[pair]) >= max_losses
    return state.status[pair] == TESTED and state.draws[pair] < limit and not has_stopped


@jit_inline
def get_loss_bounds(statistic: float, side: int, null_scale: float) -> tuple[float, float]:
    """Return (low, high): a draw at or above `low` is a right-tail loss; one at or below `high`, a left-tail loss.

    `statistic` has been divided by `null_scale` (see `compute_null_scale`). Draws between the divided and the
    undivided value are losses in both tails, so that the division cannot lower a p-value.
    """
    observed = abs(statistic) if side == ABSOLUTE else statistic
    tolerance = TIE_TOLERANCE * max(abs(observed), 1.0)
    undivided = observed * null_scale
    return min(observed, undivided) - tolerance, max(observed, undivided) + tolerance


@jit_kernel
def count_losses(
    state: PermutationState, pair: int, side: int, statistics: NDArray[np.floating], null_scale: float
) -> None:
    """Add the next permuted `statistics` of `pair`, in order, until it stops. NaN is a loss in both tails."""
    low, high = get_loss_bounds(state.statistic[pair], side, null_scale)
    max_losses = state.loss_times.shape[1]
    draw_count = state.draws[pair]
    left = state.left[pair]
    right = state.right[pair]
    loss_count = min(left, right)
    for value in statistics:
        draw_count += 1
        is_undefined = not abs(value) < np.inf
        is_below = is_undefined or value <= high
        is_above = is_undefined or (abs(value) if side == ABSOLUTE else value) >= low
        left += is_below if side <= LEFT else is_above
        right += is_below if side == LEFT else is_above
        if loss_count < max_losses and min(left, right) > loss_count:
            state.loss_times[pair, loss_count] = draw_count
            loss_count += 1
            if loss_count == max_losses:
                break
    state.draws[pair] = draw_count
    state.left[pair] = left
    state.right[pair] = right
