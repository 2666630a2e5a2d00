"""Evaluate feature swaps in models that start with additively separable sums, or with trees.

An additively separable sum has one term per feature. A squared distance is one, and so is a linear
model after any column-wise transformer. A swap changes one term of each sum, so all swaps together
cost little more than one forward pass.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from torch_bocsor._estimators.steps import Affine, Concatenate, Sequential, build_blockwise
from torch_bocsor._estimators.trees import TreeModel, extract_tree_model


@dataclass(frozen=True)
class _AffineComponent:
    """Computes `affine(transform(x))`, where each transformed column depends on one feature."""

    columns: np.ndarray
    """The feature index of each transformed column."""
    transform: Sequential
    affine: Affine

    @property
    def width(self) -> int:
        return len(self.affine.weight)

    def prepend_steps(self, steps: Sequential) -> "_AffineComponent | None":
        if (restriction := steps.restrict_outputs(self.columns)) is None:
            return None
        return replace(self, columns=restriction[0], transform=steps + self.transform)

    def bind_groups(self, groups: np.ndarray, n_groups: int, like: Tensor) -> "_GroupedAffine":
        column_groups = groups[self.columns]
        order = np.argsort(column_groups, kind="stable")
        offsets = np.searchsorted(column_groups[order], np.arange(n_groups + 1))
        weights = self.affine.weight.T.to(like).contiguous()
        return _GroupedAffine(self, weights, torch.as_tensor(order, device=like.device), offsets)


@dataclass(frozen=True)
class _GroupedAffine:
    """An affine component with its columns indexed by feature group."""

    component: _AffineComponent
    weights: Tensor
    """(n_columns, n_sums)."""
    order: Tensor
    """The indices of the transformed columns, sorted by group."""
    offsets: np.ndarray
    """(n_groups + 1,): the start of each group in `order`, then the end of the last."""

    def iter_swapped_sums(
        self, start: Tensor, point: Tensor, blocks: list[slice]
    ) -> Iterator[Tensor]:
        transformed = self.component.transform(point)
        deltas = (self.component.transform(start) - transformed).index_select(1, self.order)
        offsets = torch.as_tensor(self.offsets, device=point.device)
        for sums, delta in zip(self.component.affine(transformed), deltas, strict=True):
            for block in blocks:
                first, last = self.offsets[block.start], self.offsets[block.stop]
                # One bag per group: Σ delta[column] × weights[column], as (block size, n_sums).
                yield embedding_bag(
                    self.order[first:last],
                    self.weights,
                    offsets[block] - first,
                    mode="sum",
                    per_sample_weights=delta[first:last],
                ).add_(sums)


@dataclass(frozen=True)
class _TreeComponent:
    """A tree model whose outputs count as sums, for ensembles that mix trees with other models."""

    model: TreeModel
    groups: np.ndarray | None = None

    @property
    def columns(self) -> np.ndarray:
        return self.model.columns

    @property
    def width(self) -> int:
        return self.model.compute_outputs(torch.ones(1, len(self.columns), device="cpu")).shape[1]

    def prepend_steps(self, steps: Sequential) -> "_TreeComponent | None":
        model = extract_tree_model(steps + Sequential(self.model))
        return None if model is None else _TreeComponent(model)

    def bind_groups(self, groups: np.ndarray, n_groups: int, like: Tensor) -> "_TreeComponent":
        return _TreeComponent(self.model, groups[self.columns])

    def iter_swapped_sums(
        self, start: Tensor, point: Tensor, blocks: list[slice]
    ) -> Iterator[Tensor]:
        assert self.groups is not None
        start, point = start[:, self.columns], point[:, self.columns]
        rows, swapped_groups, swapped_outputs = self.model.evaluate_swaps(start, point, self.groups)
        for row, row_outputs in enumerate(self.model.compute_outputs(point)):
            outputs = row_outputs.repeat(blocks[-1].stop, 1)  # (n_groups, n_outputs)
            outputs[swapped_groups[rows == row]] = swapped_outputs[rows == row]
            yield from (outputs[block] for block in blocks)


_Component: TypeAlias = _AffineComponent | _TreeComponent


class SeparableModel:
    """A `SeparableFunction` that applies `head` to the concatenated outputs of `components`."""

    def __init__(self, components: Sequence[_Component], head: Sequential) -> None:
        self.components = components
        self.head = head
        self._cache: tuple[object, list[_GroupedAffine | _TreeComponent]] | None = None

    @property
    def width(self) -> int:
        return sum(component.width for component in self.components)

    def get_used_features(self, n_features: int) -> np.ndarray:
        columns = np.concatenate([component.columns for component in self.components])
        return np.isin(np.arange(n_features), columns)

    def compute_swapped_sums(
        self, start: Tensor, point: Tensor, groups: np.ndarray, blocks: list[slice]
    ) -> Iterator[Tensor]:
        key = (groups.tobytes(), point.dtype, point.device)
        cache = self._cache  # Read it once: another thread may replace it.
        if cache is None or cache[0] != key:
            cache = key, [c.bind_groups(groups, blocks[-1].stop, point) for c in self.components]
            self._cache = cache
        iterators = [component.iter_swapped_sums(start, point, blocks) for component in cache[1]]
        for sums in zip(*iterators, strict=True):
            yield sums[0] if len(sums) == 1 else torch.cat(sums, dim=1)


def extract_separable_model(sequence: Sequential) -> SeparableModel | None:
    """Split `sequence` at its first sums, or return None if an earlier step mixes columns."""
    for index, step in enumerate(sequence.steps):
        model = None
        if isinstance(step, Affine):
            affine = _AffineComponent(np.arange(step.weight.shape[1]), Sequential(), step)
            model = SeparableModel([affine], Sequential())
        elif isinstance(step, TreeModel):
            model = SeparableModel([_TreeComponent(step)], Sequential())
        elif isinstance(step, Concatenate):
            model = _merge_branches(step.branches)
        if model is not None:
            prefix, suffix = sequence.split_around(index)
            components = list(filter(None, (c.prepend_steps(prefix) for c in model.components)))
            is_complete = len(components) == len(model.components)
            return SeparableModel(components, model.head + suffix) if is_complete else None
    return None


def _merge_branches(branches: Sequence[Sequential]) -> SeparableModel | None:
    models = list(filter(None, map(extract_separable_model, branches)))
    if len(models) < len(branches):
        return None
    head = build_blockwise([model.head for model in models], [model.width for model in models])
    return SeparableModel([c for model in models for c in model.components], head)
