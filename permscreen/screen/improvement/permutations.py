"""The score c under permutations of X within strata, for the improvement in fit as the screen's test.

The multiplier bootstrap takes its variance from the residuals of the treated samples. For a sparse gene these are
often all equal, and any difference is then significant. Permutations also use the residuals of the other samples.
"""

import numpy as np
from numpy.typing import NDArray

from permscreen.kernels.draws import draw_permuted_rows, draw_permuted_sums
from permscreen.kernels.vectors import ROW_CHUNK
from permscreen.screen.analysis import Floats
from permscreen.screen.improvement.problem import ScoreSampler
from permscreen.screen.improvement.samples import SampleSet

PICK_BATCH_SIZE = 2**18
JITTER = 1e-6
"""Keeps the permutations' H₁ invertible where a direction does not vary within strata."""


class ScorePermutations:
    """The permutations of one exposure. A draw costs time in proportion to the samples with X ≠ 0.

    Parameters
    ----------
    functions
        The functions of X, with shape (functions, samples). They must be zero where X is.
    effect_count
        The number of functions g of the covariates.
    vectors
        The directions, with shape (functions · effect_count, directions).
    """

    def __init__(self, samples: SampleSet, functions: Floats, effect_count: int, vectors: Floats) -> None:
        self._samples = samples
        self._effect_count = effect_count
        nonzero = np.flatnonzero(functions.any(axis=0))
        self._values = functions[:, nonzero[np.argsort(samples.strata[nonzero], kind="stable")]]
        self._is_binary = len(functions) == 1 and bool((self._values == 1).all())
        slot_counts = np.bincount(samples.strata[nonzero], minlength=len(samples.stratum_sizes))
        self._strata = _build_stratum_table(samples, slot_counts)
        self._stratum_means = np.array([samples.compute_stratum_means(row) for row in functions])
        second_moments = np.array([[samples.compute_stratum_means(a * b) for b in functions] for a in functions])
        covariances = second_moments - self._stratum_means[:, None] * self._stratum_means
        self.vectors = self._orthonormalize_directions(covariances, vectors)

    def create_sampler(self, residuals: Floats, degrees_of_freedom: float) -> ScoreSampler:
        """Return the sampler of c minus its mean over all permutations, for `residuals` of order 1."""
        samples = self._samples
        count = self._effect_count
        rows = np.zeros((len(samples), count + -count % ROW_CHUNK), np.float32)
        for block, indices in zip(samples.blocks, samples.slices, strict=True):
            rows[indices, :count] = (block.features[:count, : len(block)] * residuals[indices].astype(np.float32)).T
        expected = np.concatenate(
            [samples.sum_features(means.take(samples.strata) * residuals, count) for means in self._stratum_means]
        )
        # Permutation within strata already allows for the degrees of freedom of the group intercepts.
        inflation = np.sqrt(max(samples.system.degrees_of_freedom / degrees_of_freedom, 1))
        vectors = self.vectors * (inflation / len(samples))
        return lambda key, draw_count: (self._draw_sums(rows, key, draw_count) - expected) @ vectors

    def _draw_sums(self, rows: NDArray[np.float32], key: np.uint64, draw_count: int) -> Floats:
        function_count, slot_count = self._values.shape
        sums = np.empty((draw_count, function_count * self._effect_count))
        if self._is_binary:
            draw_permuted_sums(self._strata, key, 0, rows, sums)
            return sums
        values = self._values.astype(np.float32)
        batch_size = max(PICK_BATCH_SIZE // slot_count, 1)
        for start in range(0, draw_count, batch_size):
            picks = np.empty((min(batch_size, draw_count - start), slot_count), np.int64)
            draw_permuted_rows(self._strata, key, start, picks)
            batch_sums = values @ rows.take(picks, axis=0)
            sums[start : start + batch_size] = batch_sums[..., : self._effect_count].reshape(len(picks), -1)
        return sums

    def _orthonormalize_directions(self, stratum_covariances: Floats, vectors: Floats) -> Floats:
        """Orthonormalize the directions in order, under the mean H₁ of the permutations.

        A permutation can give X values that are improbable given Z, which would be extreme under the observed H₁.
        """
        count = self._effect_count
        h1 = np.zeros((len(vectors), len(vectors)))
        for block in self._samples.blocks:
            covariances = stratum_covariances[..., block.strata[block.stratum_starts]]
            h1 += np.einsum("abs,jks->ajbk", covariances, block.stratum_grams[:count, :count]).reshape(h1.shape)
        gram = vectors.T @ h1 @ vectors / len(self._samples)
        cholesky = np.linalg.cholesky(gram + JITTER * np.diag(1 + gram.diagonal()))
        return np.linalg.solve(cholesky, vectors.T).T


def _build_stratum_table(samples: SampleSet, slot_counts: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the table of `kernels.draws`, for the strata that have a slot."""
    starts = np.zeros((2, len(slot_counts)), np.int64)
    for block_starts, block, indices in zip(starts, samples.blocks, samples.slices, strict=False):
        block_starts[block.strata[block.stratum_starts]] = indices.start + block.stratum_starts
    pool_sizes = np.bincount(samples.blocks[0].strata, minlength=len(slot_counts))
    table = np.column_stack([starts[0], pool_sizes, starts[1], samples.stratum_sizes, slot_counts])
    return table[slot_counts > 0]
