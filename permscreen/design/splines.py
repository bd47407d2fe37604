"""Spline bases for numeric covariates whose effect may not be linear."""

from itertools import combinations
from math import comb

import numpy as np

from permscreen.design.covariates import CovariateTerm
from permscreen.screen.analysis import Floats

BASIS_TERM = "curves of numeric covariates"
MAX_DEGREE = 3
MIN_EXPLICIT_COLUMNS = 3
COLUMNS_PER_FOURTH_ROOT = 1.3
"""A basis has this many columns per fourth root of the sample count, so that its bias shrinks faster than the noise."""
SAMPLES_PER_COLUMN = 10
MAX_ADDED_COLUMNS = 60


def expand_splines(terms: list[CovariateTerm], sample_count: int) -> list[CovariateTerm]:
    """Return `terms` followed by `BASIS_TERM`: the nonlinear columns of the spline terms, and their pairwise products.

    Z grows to at most one column per `SAMPLES_PER_COLUMN` samples. Where there is no room, a term stays a slope,
    unless it is written as `spline(column)`.
    """
    curved = [term for term in terms if term.is_spline and len(np.unique(term.to_matrix())) > 2]
    if not curved:
        return terms
    numeric_column_count = sum(term.values.shape[1] for term in terms if term.values is not None)
    spare_columns = int(np.clip(sample_count // SAMPLES_PER_COLUMN - numeric_column_count, 0, MAX_ADDED_COLUMNS))
    basis_size = min(round(COLUMNS_PER_FOURTH_ROOT * sample_count**0.25), 1 + spare_columns // len(curved))

    standardized = [_standardize_values(term.to_matrix()[:, 0]) for term in curved]
    blocks = []
    for term, values in zip(curved, standardized, strict=True):
        is_explicit = term.name not in term.sources
        blocks.append(build_curves(values, max(basis_size, MIN_EXPLICIT_COLUMNS) if is_explicit else basis_size))
    if comb(len(curved), 2) <= spare_columns - (basis_size - 1) * len(curved):
        blocks += [left * right for left, right in combinations(standardized, 2)]
    basis = np.column_stack(blocks)
    return [*terms, CovariateTerm(BASIS_TERM, values=basis, is_automatic=True)] if basis.shape[1] else terms


def build_curves(values: Floats, basis_size: int) -> Floats:
    """Return the nonlinear part of a spline basis with knots at the quantiles of `values`, shape (samples,).

    The result has up to `basis_size - 1` columns. They are orthogonal to the intercept, to `values` and to each other,
    so that a penalized learner shrinks all shapes alike.
    """
    from scipy.interpolate import BSpline

    basis_size = min(basis_size, len(np.unique(values)) - 1)
    if basis_size < 2:
        return np.empty((len(values), 0))
    degree = min(MAX_DEGREE, basis_size)
    quantiles = np.unique(np.quantile(values, np.linspace(0, 1, basis_size - degree + 2)))
    knots = np.pad(quantiles, degree, mode="edge")
    basis = BSpline.design_matrix(values, knots, degree).toarray()[:, 1:-1]
    orthonormal, triangle = np.linalg.qr(np.column_stack([np.ones(len(values)), values, basis]))
    pivots = np.diag(triangle)[2:]
    curves = (orthonormal[:, 2:] * np.sign(pivots))[:, np.abs(pivots) > np.sqrt(np.finfo(float).eps)]
    return curves * np.sqrt(len(values))


def _standardize_values(values: Floats) -> Floats:
    return (values - values.mean()) / values.std()
