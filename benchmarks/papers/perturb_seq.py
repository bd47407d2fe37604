"""Ai and Niu, §6 and Figure 6: FDR and power on control pairs of a real screen, at q = 0.05.

The paper uses the screen of Frangieh and others. This applies its protocol to that of Papalexi and others: an .h5ad
with `target`, `guide`, `replicate`, `n_umis` and `n_genes`. Each replicate draws its negative pairs independently.
"""

from dataclasses import replace

import anndata
import numpy as np

from benchmarks.papers.common import (
    SCORE_TESTS,
    build_paper_settings,
    format_percent,
    parse_arguments,
    print_titled_table,
)
from permscreen.config.settings import Settings
from permscreen.design.covariates import CovariateTerm
from permscreen.design.strata import build_automatic_strata
from permscreen.kernels.losses import create_permutation_state
from permscreen.screen.analysis import Analysis, Exposure, Response
from permscreen.screen.methods import create_method
from permscreen.screen.stopping import StoppingRule, find_discoveries
from simulation.single_tests import build_settings

CONTROL = "non-targeting"
FDR = 0.05
MAX_DRAWS = 25_000
NEGATIVES_PER_POSITIVE = 19
GUIDE_COUNT = 3
MIN_MEAN = 0.005
PAPER_FRACTION = 3 / 74
"""The paper's three guides of 74 hold about this fraction of its control cells."""
PUBLISHED = {"FDR": (6.56, 4.97, 4.56, 58.9, 58.9), "power": (78.0, 74.2, 72.2, 75.1, 75.1)}


def run_adaptive_bh(analysis: Analysis, settings: Settings, responses: list[Response]) -> np.ndarray:
    """Return the discoveries among pairs of exposure i and response i."""
    method = create_method(analysis, settings)
    stopping = replace(StoppingRule.from_settings(settings), fdr=FDR)
    states = [create_permutation_state(1, stopping.losses) for _ in responses]
    limit = 0
    while True:
        for i, (response, state) in enumerate(zip(responses, states, strict=True)):
            if limit == 0 or (state.status[0] == 0 and stopping.is_running(np.minimum(state.left, state.right))[0]):
                method.run_permutations(response, np.array([i]), state, limit)
        tested = [i for i, state in enumerate(states) if state.status[0] == 0]
        draws, left, right = np.array([np.r_[states[i].draws, states[i].left, states[i].right] for i in tested]).T
        loss_counts = np.minimum(left, right)
        weights = np.ones(len(draws))
        horizons = stopping.get_pair_horizons(stopping.find_horizon(draws, loss_counts, weights), weights)
        if (horizon := min(int(horizons[0]), MAX_DRAWS)) <= limit:
            break
        limit = horizon
    asymptotic = settings.resampling.method == "asymptotic"
    p = (
        np.concatenate([method.estimate_tail_p_values(responses[i], np.array([i])) for i in tested])
        if asymptotic
        else None
    )
    discoveries = np.zeros(len(responses), bool)
    discoveries[tested] = find_discoveries(stopping.compute_p_values(draws, loss_counts) if p is None else p, FDR)
    return discoveries


class Screen:
    def __init__(self, path: str) -> None:
        data = anndata.read_h5ad(path)
        self.obs = data.obs
        self.counts = data.to_df().astype(float)
        self.positives = sorted(set(self.obs["target"]) & set(data.var_names))
        self.eligible = self.counts.columns[self.counts.mean() >= MIN_MEAN].difference(self.positives)
        is_control = (self.obs["target"] == CONTROL).to_numpy()
        self.guides = sorted(set(self.obs["guide"][is_control]))
        self.thinned_size = round(PAPER_FRACTION * is_control.sum())
        pool = np.where(is_control, 0, -1)
        zeros = np.zeros(len(self.obs), np.int64)
        depth = self.obs["n_umis"].to_numpy(float)
        batch = self.obs["replicate"].factorize()[0]
        strata = build_automatic_strata([CovariateTerm("replicate", batch)], pool, depth, are_cells=True).levels
        self.paper_analysis = Analysis(zeros, np.log1p(depth)[:, None], zeros, pool, (), depth)
        self.default_analysis = Analysis(
            batch, np.log(self.obs[["n_umis", "n_genes"]].to_numpy(float)), strata, pool, (), depth
        )

    def run_replicate(self, thinned: bool, seed: int) -> np.ndarray:
        """Return the false discovery proportion and the power of each test."""
        rng = np.random.default_rng([6, seed])
        positives = len(self.positives)
        exposures = [Exposure(gene, np.flatnonzero(self.obs["target"] == gene)) for gene in self.positives]
        genes = [*self.positives, *rng.choice(self.eligible, NEGATIVES_PER_POSITIVE * positives)]
        for i in range(positives, len(genes)):
            cells = np.flatnonzero(self.obs["guide"].isin(rng.choice(self.guides, GUIDE_COUNT, replace=False)))
            exposures.append(
                Exposure(str(i), np.sort(rng.permutation(cells)[: self.thinned_size if thinned else None]))
            )
        tests = [
            *((self.paper_analysis, build_paper_settings(name, seed)) for name in SCORE_TESTS),
            (self.default_analysis, build_settings(seed)),
        ]
        responses = [Response(gene, self.counts[gene].to_numpy()) for gene in genes]
        discoveries = np.array(
            [
                run_adaptive_bh(replace(analysis, exposures=tuple(exposures)), settings, responses)
                for analysis, settings in tests
            ]
        )
        return np.array(
            [
                discoveries[:, positives:].sum(axis=1) / np.maximum(discoveries.sum(axis=1), 1),
                discoveries[:, :positives].mean(1),
            ]
        )


def main() -> None:
    arguments = parse_arguments(__doc__, 20, has_data_file=True)
    screen = Screen(arguments.data)
    rows = []
    for thinned, name in ((False, "3 guides"), (True, f"3 guides, thinned to {screen.thinned_size} cells")):
        results = np.array([screen.run_replicate(thinned, seed) for seed in range(arguments.replicates)])
        rows += [[name, measure, *map(format_percent, results[:, i].T)] for i, measure in enumerate(PUBLISHED)]
    rows += [["the paper's screen", measure, *figures, ""] for measure, figures in PUBLISHED.items()]
    title = f"FDR and power, % at q = {FDR} ({arguments.replicates} replicates, {len(screen.positives)} positive pairs)"
    print_titled_table(title, ["Negative pairs", "", *SCORE_TESTS, "our defaults"], rows)


if __name__ == "__main__":
    main()
