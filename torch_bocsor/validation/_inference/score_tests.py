"""Run the association test and the model-use test at every level, and tabulate their results."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from numbers import Real
from typing import Self

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional as F

from torch_bocsor._data.groups import FeatureGroups
from torch_bocsor._data.inputs import FlatInputs, InputData
from torch_bocsor._data.tensors import promote_to_float32
from torch_bocsor._utils.checks import check_count
from torch_bocsor._utils.messages import warn
from torch_bocsor.validation._attribution import SignedAttribution
from torch_bocsor.validation._design import Design
from torch_bocsor.validation._inference.confounds import Confounds
from torch_bocsor.validation._inference.counters import FamilyTest
from torch_bocsor.validation._inference.engine import Family, run_score_tests
from torch_bocsor.validation._inference.levels import Level, parse_levels
from torch_bocsor.validation._inference.model_use import BlockScores
from torch_bocsor.validation._inference.residuals import ScoreDesign, UnsupportedDesignError
from torch_bocsor.validation._p_values import PermutationResult, PValues, TestKind
from torch_bocsor.validation._problem import parse_shared_mask
from torch_bocsor.validation._refits.executor import RefitExecutor


@dataclass(frozen=True)
class ScoreTestSettings:
    """The validated arguments that both tests share."""

    design: Design
    confounds: Confounds
    group_ids: np.ndarray
    """(features,): each feature's group of `feature_mask`, or its own index."""
    levels: dict[str, Level]
    n_permutations: int
    cluster_threshold: float
    seed: int
    show_progress: bool = False

    @classmethod
    def from_arguments(
        cls,
        data: FlatInputs,
        executor: RefitExecutor,
        feature_mask: "InputData | None",
        confounds: object,
        levels: object,
        n_permutations: int,
        cluster_threshold: float,
        seed: int,
        show_progress: bool,
    ) -> Self:
        """Validate the user's arguments."""
        if not (isinstance(cluster_threshold, Real) and 1 <= cluster_threshold < np.inf):
            raise ValueError(
                f"`cluster_threshold` is {cluster_threshold!r}, but must be a z value of at least "
                "1. For a one-sided p-value, pass `scipy.stats.norm.isf(p)`."
            )
        if check_count(n_permutations, "n_permutations", minimum=0) == 0 and levels is not None:
            raise ValueError("`levels` are tested, but `n_permutations` is 0. Pass 5,000 or so.")
        group_ids = parse_shared_mask(feature_mask, data)
        group_ids = np.arange(data.n_features) if group_ids is None else group_ids
        return cls(
            executor.design,
            Confounds.from_argument(confounds, len(data), executor.join_index),
            group_ids,
            parse_levels(levels, data.spec, group_ids),
            n_permutations,
            cluster_threshold,
            seed,
            show_progress,
        )

    def create_design(self, blocks: list[np.ndarray] | None = None) -> ScoreDesign:
        """Return the design of a test of the rows in `blocks`, by default of all rows."""
        blocks = [np.arange(len(self.design))] if blocks is None else blocks
        return ScoreDesign.from_blocks(self.design, self.confounds, blocks)


@dataclass(frozen=True)
class ScoreTest:
    """The p-values of one test at every level, before they are joined with a method's map."""

    settings: ScoreTestSettings
    kind: TestKind
    features: list[FamilyTest]
    """The pooled test, and beyond two classes that of each class."""
    levels: dict[str, list[FamilyTest]]

    @classmethod
    def run(
        cls, settings: ScoreTestSettings, design: ScoreDesign, kind: TestKind, blocks: list[Tensor]
    ) -> Self:
        """Test (targets, rows, feature groups) `blocks`, and their sums for each level."""
        two_sided = kind == "association"
        graphs = {name: item.matrix for name, item in settings.levels.items() if item.names is None}
        sums = {
            name: Family([_sum_members(block, level.matrix) for block in blocks], two_sided)
            for name, level in settings.levels.items()
            if name not in graphs
        }
        families = [Family(blocks, two_sided, graphs), *sums.values()]
        features, *levels = _run_families(settings, design, families)
        return cls(settings, kind, features, dict(zip(sums, levels, strict=True)))

    def to_result(
        self, observed: SignedAttribution, effects: Tensor | None, device: torch.device
    ) -> PermutationResult:
        """Join the p-values with a map. Levels need the (targets, features) `effects`."""
        rows = [None] * len(self.features) if effects is None else list(effects.cpu().numpy())
        if len(self.features) == 1:
            return self._create_result(0, observed, rows[0], device)
        classes = self.settings.design.classes.tolist()
        by_class: dict[Hashable, PermutationResult] = {
            value: self._create_result(1 + index, observed.select_class(index), rows[index], device)
            for index, value in enumerate(classes)
        }
        return replace(self._create_result(0, observed, None, device), by_class=by_class)

    def _create_result(
        self,
        index: int,
        observed: SignedAttribution,
        effect: np.ndarray | None,
        device: torch.device,
    ) -> PermutationResult:
        test, ids = self.features[index], self.settings.group_ids
        result = PermutationResult.from_p_values(test.p_values, self.kind, observed, device, ids)
        if not self.settings.levels:
            return result
        columns = {"importance": observed.importance.numpy(), "effect": effect}
        means = pd.DataFrame(columns, dtype=float).groupby(ids).mean()  # per feature group
        tables = {}
        for name, level in self.settings.levels.items():
            if level.names is not None:
                p_values = self.levels[name][index].p_values
                tables[name] = _tabulate(p_values, level.matrix, level.names, means)
            else:
                tables[name] = _tabulate_clusters(name, *test.clusters[name], ids, means)
                tables[name].attrs["shape"] = tuple(observed.spec.shapes[0])  # of the flat indices
        return replace(result, levels=tables)


def run_association_test(
    settings: ScoreTestSettings, design: ScoreDesign, flat: Tensor
) -> ScoreTest:
    """Test the covariance of each feature, or of each group's mean, with the labels."""
    try:
        design.check_group_count()
    except UnsupportedDesignError as error:  # the refit test of other methods may still serve
        warn(f"Haufe's map cannot be significant. {error}")
    groups = FeatureGroups.from_ids(settings.group_ids, None, flat.device)
    values = flat.to(promote_to_float32(flat.dtype))
    values = values if groups.is_identity else groups.average_by_group(values)
    return ScoreTest.run(settings, design, "association", [values[None]])


def run_model_use_tests(
    settings: ScoreTestSettings, design: ScoreDesign, blocks: list[BlockScores]
) -> tuple[dict[str, ScoreTest], float]:
    """Return each method's test, and the p-value of the held-out predictions themselves."""
    tests: dict[str, ScoreTest] = {}
    first_block = blocks[0].by_method
    for name, values in first_block.items():
        same_test = next((tests[other] for other in tests if first_block[other] is values), None)
        tests[name] = same_test or ScoreTest.run(
            settings, design, "model_use", [block.by_method[name] for block in blocks]
        )
    margins = Family([block.margins for block in blocks], two_sided=False)
    [[pooled, *_]] = _run_families(replace(settings, show_progress=False), design, [margins])
    return tests, float(pooled.p_values.p_value[0])


def _run_families(
    settings: ScoreTestSettings, design: ScoreDesign, families: list[Family]
) -> list[list[FamilyTest]]:
    # Every test has the same draws, so that its result does not depend on the other methods.
    rng = np.random.default_rng([settings.seed, 1])
    return run_score_tests(
        design,
        families,
        settings.n_permutations,
        settings.cluster_threshold,
        rng,
        settings.show_progress,
    )


def _sum_members(values: Tensor, membership: sparse.csr_array) -> Tensor:
    """Sum (targets, rows, features) `values` over each column of `membership`."""
    columns = membership.tocsc()
    members, offsets = (
        torch.as_tensor(array.astype(np.int64), device=values.device)
        for array in (columns.indices, columns.indptr[:-1])
    )
    # Subtracting a row keeps large offsets from rounding away the differences between rows.
    batches = (
        F.embedding_bag(members, (batch - target[0]).T.contiguous(), offsets, mode="sum").T
        for target in values
        for batch in target.split(64)
    )
    return torch.cat(list(batches)).view(*values.shape[:2], -1)


def _tabulate(
    test: PValues, membership: sparse.csr_array, names: pd.Index, means: pd.DataFrame
) -> pd.DataFrame:
    sizes = membership.sum(axis=0).astype(np.int64)
    member_means = {name: membership.T @ means[name].to_numpy() / sizes for name in means}
    p_values = {name: values.astype(float) for name, values in test._asdict().items()}
    del p_values["null_maxima"]
    return pd.DataFrame({"n_features": sizes, **member_means, **p_values}, index=names)


def _tabulate_clusters(
    name: str, test: PValues, members: list[np.ndarray], group_ids: np.ndarray, means: pd.DataFrame
) -> pd.DataFrame:
    cluster_ids = np.full(len(means), -1)
    for index, groups in enumerate(members):
        cluster_ids[groups] = index
    rows = np.flatnonzero(cluster_ids >= 0)
    entries = np.ones(len(rows)), (rows, cluster_ids[rows])
    membership = sparse.csr_array(entries, (len(means), len(members)))
    table = _tabulate(test, membership, pd.RangeIndex(1, len(members) + 1, name=name), means)
    features = pd.Series(group_ids).groupby(cluster_ids[group_ids]).indices
    table["features"] = pd.Series({1 + i: features[i] for i in range(len(members))}, dtype=object)
    return table
