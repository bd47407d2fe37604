"""A two-component mixture that separates a guide's carriers from cells with its ambient RNA.

A cell of relative depth s has Poisson UMIs with mean s·μ·g. A fraction π of the cells are carriers, with μ = μ₁; the
others have μ = μ₀. g is gamma with mean 1 and variance (dispersion) a₁ or a₀, because guide expression varies widely
between cells. Cells with no UMI are fixed as non-carriers, so the cost is linear in the non-zero counts.
"""

from math import exp, lgamma, log

import numpy as np
from numpy.typing import NDArray

from permscreen.kernels.jit import jit_kernel

type Floats = NDArray[np.float64]

MAX_ITERATIONS = 50
TOLERANCE = 1e-3
MIN_INITIAL_CARRIER_UMIS = 3
# These bounds separate the components, so that a guide with only ambient UMIs gets no carriers.
MIN_CARRIER_MEAN = 5.0
MIN_MEAN_RATIO = 10.0
MIN_DISPERSION = 1e-3
MAX_CARRIER_DISPERSION = 1.0
MAX_AMBIENT_DISPERSION = 10.0


@jit_kernel
def fit_carrier_probabilities(
    umis: Floats, depths: Floats, cell_count: int, depth_sum_of_squares: float, posteriors: Floats
) -> None:
    """Fit the mixture to one guide by EM, with moment estimates in the M step.

    Parameters
    ----------
    umis : ndarray, shape (entries,)
        The non-zero counts, in increasing order.
    depths : ndarray, shape (entries,)
        The relative depths of their cells. Over all cells, the mean depth is 1.
    cell_count : int
        Includes the cells with no UMI.
    depth_sum_of_squares : float
        Over all cells.
    posteriors : ndarray, shape (entries,)
        Output: the probability that each cell is a carrier.
    """
    umi_sum = 0.0
    umi_sum_of_squares = 0.0
    for count in umis:
        umi_sum += count
        umi_sum_of_squares += count * count
    # Carriers hold most UMIs, so Σy²/Σy approximates μ₁. The initial threshold is its square root.
    for index in range(len(umis)):
        count = umis[index]
        posteriors[index] = count >= MIN_INITIAL_CARRIER_UMIS and count * count * umi_sum > umi_sum_of_squares

    for _ in range(MAX_ITERATIONS):
        carrier_count = 0.0
        carrier_umis = 0.0
        carrier_factorial_moment = 0.0
        carrier_depth = 0.0
        carrier_squared_depth = 0.0
        for index in range(len(umis)):
            weight = posteriors[index]
            carrier_count += weight
            carrier_umis += weight * umis[index]
            carrier_factorial_moment += weight * umis[index] * (umis[index] - 1)
            carrier_depth += weight * depths[index]
            carrier_squared_depth += weight * depths[index] * depths[index]
        if carrier_count < TOLERANCE:
            return

        # E y = sμ and E y(y − 1) = s²μ²(1 + a). The ambient component gets a pseudocount of one UMI and one cell.
        ambient_mean = (umi_sum - carrier_umis + 1) / (cell_count - carrier_depth + 1)
        carrier_mean = max(carrier_umis / carrier_depth, MIN_CARRIER_MEAN, MIN_MEAN_RATIO * ambient_mean)
        ambient_factorial_moment = umi_sum_of_squares - umi_sum - carrier_factorial_moment
        ambient_squared_depth = depth_sum_of_squares - carrier_squared_depth + 1
        ambient_dispersion = ambient_factorial_moment / (ambient_mean * ambient_mean * ambient_squared_depth) - 1
        ambient_dispersion = min(max(ambient_dispersion, MIN_DISPERSION), MAX_AMBIENT_DISPERSION)
        carrier_dispersion = carrier_factorial_moment / (carrier_mean * carrier_mean * carrier_squared_depth) - 1
        carrier_dispersion = min(max(carrier_dispersion, MIN_DISPERSION), MAX_CARRIER_DISPERSION)

        # The log odds are a ratio of negative binomial densities. Equal counts share the term without the depth.
        ambient_shape = 1 / ambient_dispersion
        carrier_shape = 1 / carrier_dispersion
        ambient_scale = ambient_dispersion * ambient_mean
        carrier_scale = carrier_dispersion * carrier_mean
        log_prior_odds = log(carrier_count / (cell_count - carrier_count + 1))
        constant_term = log_prior_odds - lgamma(carrier_shape) + lgamma(ambient_shape)
        count_term = 0.0
        total_change = 0.0
        for index in range(len(umis)):
            count = umis[index]
            if index == 0 or count != umis[index - 1]:
                count_term = lgamma(count + carrier_shape) - lgamma(count + ambient_shape)
                count_term += count * log(carrier_scale / ambient_scale)
            depth_term = (count + ambient_shape) * log(1 + ambient_scale * depths[index])
            depth_term -= (count + carrier_shape) * log(1 + carrier_scale * depths[index])
            posterior = 1 / (1 + exp(-(constant_term + count_term + depth_term)))
            total_change += abs(posterior - posteriors[index])
            posteriors[index] = posterior
        if total_change < TOLERANCE * carrier_count:
            return
