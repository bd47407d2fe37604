"""The covariate matrix Z of one analysis."""

from typing import NamedTuple

import numpy as np

from permscreen.design.covariates import CovariateTerm
from permscreen.design.factors import count_levels, is_constant_within
from permscreen.design.limits import validate_matrix_size
from permscreen.design.splines import BASIS_TERM
from permscreen.kernels.algebra import RANK_TOLERANCE
from permscreen.screen.analysis import Floats, Ints
from permscreen.screen.models.sample_order import center_within_groups


class CovariateMatrix(NamedTuple):
    z: Floats
    """Shape (samples, columns), with no intercept."""
    redundant_terms: list[str]
    """The names of the terms that contribute no column."""
    exposure_columns: dict[str, int]
    """The column index of each exposure that is also a covariate."""
    basis_columns: tuple[int, ...]
    """The indices of the nonlinear spline columns."""


def build_covariate_matrix(terms: list[CovariateTerm], group: Ints, allocated_bytes: int = 0) -> CovariateMatrix:
    """Build Z, without the columns that are collinear with the group intercepts and the preceding columns.

    Columns that are exposures come last, and are kept even if collinear: dropping one of two equal exposures would
    attribute their effect to the other.

    Parameters
    ----------
    terms
        Terms over the samples of the analysis.
    group
        Shape (samples,). Each level has its own intercept.
    allocated_bytes
        The size of the covariate matrices of the analyses planned so far.
    """
    encoded_terms = [term for term in terms if not is_nested(group, term)]
    column_count = sum(term.count_columns() for term in encoded_terms)
    validate_matrix_size("an analysis", len(group), column_count, allocated_bytes)

    ordinary_terms = [term for term in encoded_terms if not term.exposure_names]
    blocks = [term.to_matrix() for term in ordinary_terms]
    z = np.concatenate([np.empty((len(group), 0)), *blocks], axis=1)
    independent = _find_independent_columns(z, group)
    column_terms = np.repeat([term.name for term in ordinary_terms], [block.shape[1] for block in blocks])
    used_names = set(column_terms[independent])
    redundant_terms = [term.name for term in terms if term.name not in used_names and not term.exposure_names]

    z_columns = [z[:, independent]]
    exposure_columns: dict[str, int] = {}
    for term in terms:
        if term.exposure_names:
            for name, column in zip(term.exposure_names, term.to_matrix().T, strict=True):
                if not is_constant_within(group, column):
                    exposure_columns[name] = len(independent) + len(exposure_columns)
                    z_columns.append(column)
    basis_columns = tuple(index for index, name in enumerate(column_terms[independent]) if name == BASIS_TERM)
    z = np.ascontiguousarray(np.column_stack(z_columns))
    return CovariateMatrix(z, redundant_terms, exposure_columns, basis_columns)


def is_nested(levels: Ints, term: CovariateTerm) -> bool:
    """Return whether `term` is a factor that is constant within each of `levels`."""
    return term.is_factor and is_constant_within(levels, term.factor)


def _find_independent_columns(z: Floats, group: Ints) -> list[int]:
    """Run a Cholesky factorization of the within-group Gram matrix that skips columns with a negligible pivot."""
    varying = [index for index, column in enumerate(z.T) if not is_constant_within(group, column)]
    validate_matrix_size("the check for collinearity", len(varying), len(varying))
    centered = np.empty((len(varying), len(z)))
    for row, index in zip(centered, varying, strict=True):
        row[:] = center_within_groups(z[:, index], group)
        row /= np.abs(row).max()
    gram = centered @ centered.T
    cholesky = np.zeros((min(len(varying), len(z)), len(varying)))
    max_rank = len(z) - count_levels(group)
    independent: list[int] = []
    for position, index in enumerate(varying):
        rank = len(independent)
        residual = gram[position] - cholesky[:rank, position] @ cholesky[:rank]
        if residual[position] > RANK_TOLERANCE * gram[position, position]:
            cholesky[rank] = residual / np.sqrt(residual[position])
            independent.append(index)
        if len(independent) == max_rank:
            return varying  # With more columns than rows all are collinear, and a penalized learner uses them all.
    return independent
