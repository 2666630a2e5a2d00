"""Run score tests in bounded memory.

The work is a loop over batches of draws, and within each over tiles of columns. Sign flips and
permutations are counted separately, and the larger of their two p-values is reported.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from scipy import sparse
from scipy.stats import norm
from torch import Tensor

from torch_bocsor._utils.memory import get_batch_memory_budget
from torch_bocsor._utils.messages import create_progress_bar
from torch_bocsor.validation._inference.counters import ExceedanceCounter, FamilyTest
from torch_bocsor.validation._inference.residuals import ScoreDesign
from torch_bocsor.validation._inference.statistics import (
    FeatureResidualizer,
    PermutationStatistic,
    SignFlipStatistic,
    TwoClassSignFlipStatistic,
    draw_signs,
    list_unit_pairs,
)

_MAX_DRAW_VALUES = 2**23
"""The most label residuals in one batch of draws."""
_MAX_EXCEEDANCES = 2**19
"""The most entries of clusters that one batch of draws is expected to have."""
_TILE_COPIES = 4
_MIN_TILE_WIDTH = 128
"""With fewer columns, a matrix product spends much of its time reading the draws."""

_Statistic = PermutationStatistic | SignFlipStatistic | TwoClassSignFlipStatistic


@dataclass(frozen=True)
class Family:
    """Columns that are tested and corrected together."""

    blocks: list[Tensor]
    """For each block, (targets or 1, rows, columns) values that do not depend on a row's label."""
    two_sided: bool
    graphs: dict[str, sparse.csr_array] = field(default_factory=dict)
    """The (columns, nodes) incidence matrix of each level of clusters."""

    @property
    def n_columns(self) -> int:
        return self.blocks[0].shape[2]


def run_score_tests(
    design: ScoreDesign,
    families: Sequence[Family],
    n_draws: int,
    cluster_threshold: float,
    rng: np.random.Generator,
    show_progress: bool = False,
) -> list[list[FamilyTest]]:
    """Test each family. Beyond two classes, its pooled test is followed by one for each class."""
    device = families[0].blocks[0].device
    batch_size = _select_batch_size(design, families, n_draws, cluster_threshold)
    tiler = _Tiler(design, device, batch_size)
    identity = np.arange(design.n_units)[None]
    observed = [PermutationStatistic(design, item, identity, device) for item in design.targets]
    counters = [tiler.create_counters(family, observed, cluster_threshold) for family in families]

    is_simple = TwoClassSignFlipStatistic.applies_to(design)
    flip_class = TwoClassSignFlipStatistic if is_simple else SignFlipStatistic
    total = n_draws * sum(family.n_columns for family in families)
    with create_progress_bar("Score tests", total, show_progress) as progress:
        for first in range(0, n_draws, batch_size):
            draw_count = min(batch_size, n_draws - first)
            sources = design.permuter.draw_source_units(rng, draw_count)
            signs = draw_signs(design.n_groups, draw_count, rng)
            nulls: list[Sequence[_Statistic]] = [
                [PermutationStatistic(design, item, sources, device) for item in design.targets],
                [flip_class(design, item, signs, device) for item in design.targets],
            ]
            for family, family_counters in zip(families, counters, strict=True):
                for columns, residuals in tiler.residualize_tiles(family):
                    for null_index, null in enumerate(nulls):
                        tiles = tiler.compute_statistics(family, residuals, null)
                        for counter, tile in zip(family_counters, tiles, strict=True):
                            counter.nulls[null_index].add_tile(columns, tile)
                    progress.update(draw_count * residuals[0].shape[1])
                for counter in family_counters:
                    counter.finish_batch()
    return [[counter.compute_test() for counter in items] for items in counters]


def _select_batch_size(
    design: ScoreDesign, families: Sequence[Family], n_draws: int, cluster_threshold: float
) -> int:
    term_count = max(design.n_units, list_unit_pairs(design)[0].shape[1])
    size = _MAX_DRAW_VALUES / (term_count * len(design.targets))
    for family in families:
        if family.graphs:
            exceedance_count = 2 * norm.sf(cluster_threshold) * family.n_columns
            size = min(size, _MAX_EXCEEDANCES / max(exceedance_count, 1))
    return int(min(n_draws, max(size, 16)))


class _Tiler:
    """Computes the statistics of a family, for as many columns at a time as fit the budget."""

    def __init__(self, design: ScoreDesign, device: torch.device, draw_count: int) -> None:
        self._design = design
        self._residualizers = [FeatureResidualizer(design, item, device) for item in design.targets]
        height = max(draw_count, 4 * len(design.permuter.row_units)) * len(design.targets)
        width = get_batch_memory_budget(device) // (4 * _TILE_COPIES * height)
        self._width = max(width, _MIN_TILE_WIDTH)

    def residualize_tiles(self, family: Family) -> Iterator[tuple[slice, list[Tensor]]]:
        """Yield each tile's columns, and their residuals for each target."""
        for first in range(0, family.n_columns, self._width):
            columns = slice(first, first + self._width)
            yield (
                columns,
                [
                    item.residualize([block[i % len(block), :, columns] for block in family.blocks])
                    for i, item in enumerate(self._residualizers)
                ],
            )

    def compute_statistics(
        self, family: Family, residuals: list[Tensor], statistics: Sequence[_Statistic]
    ) -> list[Tensor]:
        """Return the (columns, draws) statistics of each target, after the pooled ones if any."""
        tiles = [item.compute_statistics(a) for item, a in zip(statistics, residuals, strict=True)]
        if len(tiles) == 1:
            return tiles
        return [_pool_classes(tiles, self._design.class_fractions, family.two_sided), *tiles]

    def create_counters(
        self, family: Family, observed: Sequence[_Statistic], cluster_threshold: float
    ) -> list[ExceedanceCounter]:
        """Compute the observed statistics, and return a counter for each test of the family."""
        tiles = [
            torch.cat(self.compute_statistics(family, residuals, observed), dim=1)
            for _, residuals in self.residualize_tiles(family)
        ]
        statistics = torch.cat(tiles).T  # (tests, columns)
        is_pooled = [len(statistics) > 1] + [False] * (len(statistics) - 1)
        return [
            ExceedanceCounter(
                values, family.two_sided and not pooled, family.graphs, cluster_threshold
            )
            for values, pooled in zip(statistics, is_pooled, strict=True)
        ]


def _pool_classes(tiles: list[Tensor], fractions: np.ndarray, two_sided: bool) -> Tensor:
    """Combine the statistics of each class against the rest into one that is about normal."""
    class_count = len(tiles)
    pooled = torch.zeros_like(tiles[0])
    if not two_sided:
        for tile in tiles:
            pooled.add_(tile, alpha=(class_count - 1) ** 0.5 / class_count)
        return pooled
    # The chi-square of an analysis of variance, and Wilson and Hilferty's (1931) z for it.
    for tile, fraction in zip(tiles, fractions, strict=True):
        pooled.addcmul_(tile, tile, value=(1 - fraction) / (class_count - 1))
    variance = 2 / (9 * (class_count - 1))
    return pooled.log_().div_(3).exp_().sub_(1 - variance).div_(variance**0.5)
