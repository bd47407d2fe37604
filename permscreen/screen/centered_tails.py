"""Tail p-values of the stratum-centered statistic, which rank the hits that adaptive stopping leaves tied."""

import numpy as np

from permscreen.config.settings import Settings
from permscreen.kernels.centered_tail import compute_centered_tails
from permscreen.kernels.losses import SIDES
from permscreen.screen.analysis import Analysis, Floats, Ints, Response
from permscreen.screen.methods.registry import get_side
from permscreen.screen.models.glm import fit_null_model, make_family
from permscreen.screen.models.sample_order import get_sample_order
from permscreen.screen.random_streams import derive_stream_key


def estimate_centered_tails(
    analysis: Analysis, settings: Settings, response: Response, exposure_indices: Ints, statistics: Floats
) -> Floats:
    """Return the p-values that unlimited permutations would give, or NaN where no estimate is reliable.

    Parameters
    ----------
    analysis : Analysis
    settings : Settings
        Gives the null model, the side and the seed. For `side: both` the tail is doubled.
    response : Response
    exposure_indices : ndarray of shape (pairs,)
        Indices of binary exposures in `analysis.exposures`.
    statistics : ndarray of shape (pairs,)
        The observed statistics, after any deflation for guide variation.
    """
    order = get_sample_order(analysis)
    _, fit = fit_null_model(order, make_family(settings.test), response)
    exposures = np.array(exposure_indices, np.int64)
    thresholds = np.array(statistics, np.float64)
    names = [analysis.exposures[index].name for index in exposures]
    keys = np.array([derive_stream_key(settings.seed, name, "tail") for name in names], np.uint64)
    side = SIDES[get_side(settings)]
    p_values = np.empty(len(exposures))
    for pool, entries in order.group_by_pool(exposures):
        p_values[entries] = compute_centered_tails(
            fit.residual, pool, order.treated_samples, exposures[entries], thresholds[entries], side, keys[entries]
        )
    return p_values
