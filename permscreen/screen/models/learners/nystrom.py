"""Low-rank features of a Gaussian kernel, by randomly pivoted Cholesky (Chen, Epperly, Tropp and Webber)."""

import numpy as np

from permscreen.screen.analysis import Floats

KERNEL_TOLERANCE = 1e-7
"""Landmark selection stops once every entry of the kernel matrix is approximated within this error."""


class GaussianFeatures:
    """At most `rank` features φ with φ(a)′φ(b) ≈ exp(−gamma·|a − b|²), exact for that many points or fewer.

    Each landmark is drawn in proportion to the residual diagonal of the kernel matrix. A uniform draw would
    miss small clusters, such as the few treated cells among the (X, Z) of PCM. `points` has shape (samples, columns).
    """

    def __init__(self, points: Floats, gamma: float, rank: int, rng: np.random.Generator) -> None:
        sample_count = len(points)
        squared_norms = (points**2).sum(axis=1)
        features = np.empty((min(rank, sample_count), sample_count))
        residual_diagonal = np.ones(sample_count)
        pivots: list[int] = []
        while (k := len(pivots)) < len(features) and residual_diagonal.max() > KERNEL_TOLERANCE:
            cumulative = np.cumsum(residual_diagonal * (residual_diagonal > KERNEL_TOLERANCE))
            pivot = int(np.searchsorted(cumulative, rng.random() * cumulative[-1], side="right"))
            kernel = np.exp(-gamma * (squared_norms - 2 * (points @ points[pivot]) + squared_norms[pivot]))
            features[k] = (kernel - features[:k, pivot] @ features[:k]) / np.sqrt(residual_diagonal[pivot])
            residual_diagonal -= features[k] ** 2
            pivots.append(pivot)
        self.gamma = gamma
        self.landmarks = points[pivots]
        self._whitening = np.linalg.inv(np.triu(features[: len(pivots), pivots]))

    def __call__(self, points: Floats) -> Floats:
        """Return the features, with shape (samples, landmarks)."""
        return self._evaluate_kernel(points) @ self._whitening

    def predict(self, points: Floats, slopes: Floats) -> Floats:
        """Return `self(points) @ slopes` without forming the features."""
        return self._evaluate_kernel(points) @ (self._whitening @ slopes)

    def _evaluate_kernel(self, points: Floats) -> Floats:
        exponent = points @ (2 * self.gamma * self.landmarks.T)
        exponent -= self.gamma * (points**2).sum(axis=1)[:, None]
        exponent -= self.gamma * (self.landmarks**2).sum(axis=1)
        return np.exp(exponent, out=exponent)
