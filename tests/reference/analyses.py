"""Small analyses, and responses of every family, for the comparisons with reference implementations."""

import numpy as np

from permscreen.config.settings import Settings
from permscreen.config.test import FAMILY_LINKS
from permscreen.screen.analysis import Analysis, Exposure
from tests.reference import score as reference

MODELS = [(family, link) for family, links in FAMILY_LINKS.items() for link in links]
DISPERSION = 0.4
TARGET = np.array([0])


def build_settings(family="negative_binomial", link=None, **options):
    return Settings(test={"family": family, "link": link, "dispersion": DISPERSION} | options)


def simulate_analysis(design="controls", dose=False, n=600, k=60, p=2, groups=3, seed=0):
    """One target whose cells lean to a high first covariate, and two strata in each batch.

    `controls` compares it with a third of the cells, `rest` with all others; in `table` every sample has a dose.
    """
    rng = np.random.default_rng(seed)
    group = rng.integers(groups, size=n)
    z = rng.normal(size=(n, p))
    treated = np.sort(np.argsort(rng.gumbel(size=n) + z[:, :1].sum(axis=1) / 2)[0 if design == "table" else -k :])
    pool = np.zeros(n, int)
    if design == "controls":
        pool[rng.random(n) > 1 / 3] = pool[treated] = -1
    doses = rng.uniform(0.2, 2, len(treated)) if dose or design == "table" else None
    strata = 2 * group + rng.integers(2, size=n)
    return Analysis(group, z, strata, pool, (Exposure("A", treated, dose=doses),))


def get_exposure_values(analysis):
    x = np.zeros(analysis.sample_count)
    exposure = analysis.exposures[0]
    x[exposure.treated] = 1.0 if exposure.dose is None else exposure.dose
    return x


def simulate_response(analysis, family="negative_binomial", mean=4.0, fold=1.0, seed=1):
    """The mean moves with the batch and the covariates, and stays well inside the range of every link."""
    rng = np.random.default_rng(seed)
    shift = 0.2 * np.tanh(analysis.z.sum(axis=1)) + 0.15 * np.cos(analysis.group)
    mean = mean * np.exp(shift) * fold ** get_exposure_values(analysis)
    match family:
        case "negative_binomial":
            return rng.poisson(rng.gamma(1 / DISPERSION, mean * DISPERSION)).astype(float)
        case "poisson":
            return rng.poisson(mean).astype(float)
        case "binomial":
            return (rng.random(analysis.sample_count) < mean / (mean + 6)).astype(float)
        case "gamma":
            return rng.gamma(5, mean / 5)
    return mean + rng.uniform(-1, 1, analysis.sample_count) * np.sqrt(mean)


def fit_reference_null(analysis, y, family, link, rows=slice(None), dispersion=DISPERSION):
    design = reference.build_design_matrix(analysis.z[rows], analysis.group[rows])
    return reference.fit_null_model(y[rows], design, reference.create_family(family, link, dispersion))
