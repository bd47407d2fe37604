"""Covariate selection for effects whose full model has more coefficients than samples."""

import numpy as np

from permscreen.kernels.algebra import RANK_TOLERANCE
from permscreen.screen.analysis import Floats, Ints

SAMPLES_PER_SELECTED_COLUMN = 4


def select_confounders(z: Floats, group: Ints, x: Floats, y: Floats) -> Ints:
    """Return the columns of `z` that predict `x` or `y`: double selection (Belloni, Chernozhukov and Hansen, 2014).

    Parameters
    ----------
    z : ndarray of shape (samples, columns)
    group : ndarray of shape (samples,)
        Each level has an intercept.
    x, y : ndarray of shape (samples,)
    """
    _, levels, sizes = np.unique(group, return_inverse=True, return_counts=True)
    columns = np.column_stack([x, y, z])
    sums = np.zeros((len(sizes), columns.shape[1]))
    np.add.at(sums, levels, columns)
    columns -= (sums / sizes[:, None])[levels]
    covariates = columns[:, 2:]
    degrees_of_freedom = len(x) - len(sizes)
    return np.union1d(*(_select_forward(covariates, columns[:, j], degrees_of_freedom) for j in range(2)))


def _select_forward(z: Floats, target: Floats, degrees_of_freedom: int) -> Ints:
    """Add the column of `z` that explains most of `target`, while it explains more than the best noise column would."""
    norms = np.einsum("ij,ij->j", z, z)
    min_norms = RANK_TOLERANCE * norms
    min_residual_norm = RANK_TOLERANCE * (target @ target)
    threshold = 2 * np.log(max(z.shape[1], 2))
    basis = np.empty((0, len(target)))
    residual = target
    selected: list[int] = []
    while len(selected) < degrees_of_freedom // SAMPLES_PER_SELECTED_COLUMN and residual @ residual > min_residual_norm:
        gains = np.divide((residual @ z) ** 2, norms, out=np.zeros(len(norms)), where=norms > min_norms)
        best = int(gains.argmax())
        if gains[best] * (degrees_of_freedom - len(selected) - 1) <= threshold * (residual @ residual - gains[best]):
            break
        direction = z[:, best] - (basis @ z[:, best]) @ basis
        direction /= np.linalg.norm(direction)
        basis = np.vstack([basis, direction])
        residual = residual - (residual @ direction) * direction
        norms = norms - (direction @ z) ** 2
        selected.append(best)
    return np.array(selected, np.int64)
