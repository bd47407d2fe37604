"""Simulated tables of (X, Y, Z) with linear or nonlinear confounding and effects."""

from collections.abc import Callable

import numpy as np

from simulation.single_tests import build_analysis, build_settings, is_rejected

SAMPLE_COUNT = 200

type Data = tuple[np.ndarray, np.ndarray, np.ndarray]
type Design = Callable[[np.random.Generator], Data]


def create_linear_confounding(columns: int, explained: float) -> Design:
    """Three of the covariates explain this fraction of the variance of both X and Y."""

    def simulate(rng: np.random.Generator) -> Data:
        z = rng.normal(size=(SAMPLE_COUNT, columns))
        xi, noise = rng.normal(size=(2, SAMPLE_COUNT))
        shared = z[:, :3].sum(axis=1) * np.sqrt(explained / (1 - explained) / 3)
        return shared + xi, shared + noise, z

    return simulate


def simulate_curved_confounding(rng: np.random.Generator) -> Data:
    z, xi, noise = rng.normal(size=(3, SAMPLE_COUNT))
    return np.cos(2 * z) + xi, np.cos(2 * z) + noise, z


def simulate_curved_response(rng: np.random.Generator) -> Data:
    z, xi, noise = rng.normal(size=(3, SAMPLE_COUNT))
    return xi, np.cos(2 * z) + noise, z


def simulate_slope(rng: np.random.Generator) -> Data:
    z, xi, noise = rng.normal(size=(3, SAMPLE_COUNT))
    return z + xi, z + 0.25 * xi + noise, z


def simulate_u_shape(rng: np.random.Generator) -> Data:
    z, xi, noise = rng.normal(size=(3, SAMPLE_COUNT))
    return z + xi, z + 0.6 * xi**2 + noise, z


def simulate_sign_change(rng: np.random.Generator) -> Data:
    x = rng.binomial(1, 0.5, SAMPLE_COUNT).astype(float)
    z, noise = rng.normal(size=(2, SAMPLE_COUNT))
    return x, z + 1.5 * (x - 0.5) * z + noise, z


def compute_rejections(simulate: Design, replicates: int, **test: object) -> list[bool]:
    def run_replicate(seed: int) -> bool:
        x, y, z = simulate(np.random.default_rng(seed))
        return is_rejected(build_analysis(x, z), build_settings(seed, **test), y)

    return [run_replicate(seed) for seed in range(replicates)]
