"""The coordinates in which H₁ is the identity and the smoothness penalty is diagonal."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from permscreen.kernels.smoothness import SmoothnessRule
from permscreen.screen.analysis import Floats
from permscreen.screen.models.bases import orient_vectors
from permscreen.screen.models.learners.smoothers import EIGENVALUE_TOLERANCE

CANDIDATE_POSITIONS = np.linspace(0, 1, 12)
"""The positions of cross-validation's candidate penalties between the largest and the smallest, on a log scale."""
MAX_PENALTY = 100.0
"""The largest penalty, times the roughness of the second smoothest direction."""
MIN_PENALTY = 0.01
"""The smallest penalty, times the roughness of the roughest direction."""


@dataclass(frozen=True, eq=False)
class Directions:
    """The generalized eigenvectors of H₁ and the penalty, smoothest first."""

    vectors: Floats
    """V, of shape (basis functions, directions), with V′H₁V = I."""
    roughness: Floats
    """d: the squared RKHS norm of each direction, divided by that of the smoothest."""

    @classmethod
    def from_gram(cls, h1: Floats) -> Self:
        """Diagonalize `h1` for a basis whose penalty is the identity, dropping directions that vanish on the data."""
        values, vectors = np.linalg.eigh(h1)
        kept = np.flatnonzero(values > EIGENVALUE_TOLERANCE * values[-1])[::-1]
        return cls(orient_vectors(vectors[:, kept]) / np.sqrt(values[kept]), values[-1] / values[kept])

    def build_rule(self, bound: float, roughness_cost: float) -> SmoothnessRule:
        """Return the constraint of equation (21). `bound` is λ or `CROSS_VALIDATED`."""
        return SmoothnessRule(self.roughness, self._shrinkage, float(bound), float(roughness_cost))

    @cached_property
    def _shrinkage(self) -> NDArray[np.float32]:
        """w = 1 / (1 + penalty·d) and w² for each penalty, scaled so that the smoothest direction is not shrunk."""
        penalties = np.zeros(1)
        if len(self.roughness) > 1:
            largest = MAX_PENALTY / self.roughness[1]
            smallest = MIN_PENALTY / self.roughness[-1]
            penalties = largest * (smallest / largest) ** CANDIDATE_POSITIONS
        weights = (1 + penalties[:, None]) / (1 + penalties[:, None] * self.roughness)
        return np.hstack([weights, weights**2]).reshape(-1, len(self.roughness)).astype(np.float32)
