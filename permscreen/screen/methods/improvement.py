"""The improvement in fit as the screen's test (Hudson 2023, §5.1)."""

import numpy as np

from permscreen.config.settings import Settings
from permscreen.kernels.improvement_interval import BootstrapSpec, draw_multiplier_statistics
from permscreen.kernels.smoothness import evaluate_draws, fit_direction
from permscreen.screen.analysis import Analysis, Exposure, Floats, Response
from permscreen.screen.improvement.pairs import ProblemBuilder
from permscreen.screen.methods.base import PairTest, PairwiseMethod
from permscreen.screen.random_streams import derive_stream_key
from permscreen.screen.status import Status


class ImprovementTest(PairwiseMethod):
    """The statistic is nΨ, divided by the mean squared error of the null fit if the measure has one."""

    block_size = 256
    statistic_degree = 2
    holds_gil = True

    def __init__(self, analysis: Analysis, settings: Settings) -> None:
        super().__init__(analysis, settings)
        self._problems = ProblemBuilder(analysis, settings, with_permutations=True)

    def prepare_pair(self, response: Response, exposure: Exposure) -> PairTest | Status:
        prepared = self._problems.prepare_pair(response, exposure)
        if isinstance(prepared, Status):
            return prepared
        problem, rule = prepared
        score, covariance = problem.compute_moments()
        sampler = problem.create_score_sampler() if self.settings.improvement.null_draws == "larger" else None

        def draw_block(block_index: int) -> Floats:
            key = derive_stream_key(self.settings.seed, exposure.name, block_index)
            normals = np.random.default_rng(key).standard_normal((len(score), self.block_size), np.float32)
            draws = draw_multiplier_statistics(covariance, rule, BootstrapSpec(normals, 0, self.block_size))
            if sampler is not None:
                scores = np.ascontiguousarray(sampler(key, self.block_size).T, np.float32)
                draws = maximize_by_rank(evaluate_draws(scores, covariance, rule), draws)
            return problem.sample_count * draws.astype(np.float64)

        statistic, _ = fit_direction(score, covariance, rule)
        return PairTest(problem.sample_count * statistic, draw_block)


def maximize_by_rank(draws: Floats, other_draws: Floats) -> Floats:
    """Raise each of `draws` to the value of the same rank in `other_draws`, so that every quantile is the larger.

    The order of `draws` is kept, because the test may stop after any of them.
    """
    order = np.argsort(draws)
    raised = np.empty_like(draws)
    raised[order] = np.maximum(draws[order], np.sort(other_draws))
    return raised
