"""Combine a forest with its preprocessing and postprocessing into one step."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from torch_bocsor._estimators.steps import Concatenate, Sequential, Step, build_blockwise
from torch_bocsor._estimators.trees.forest import Forest

_CHECK_ROW_COUNT = 8


class TreeModel(Step):
    """Computes `head(forest.compute_sums(preprocess(x[:, columns])))`. Implements `TreeEnsemble`.

    `preprocess` is column-wise. The model runs on the CPU, and in float64 from the leaves onward.
    """

    def __init__(
        self, columns: np.ndarray, preprocess: Sequential, forest: Forest, head: Sequential
    ) -> None:
        super().__init__(self._forward, differentiable=False)
        self.columns = columns
        self.preprocess = preprocess
        self.forest = forest
        self.head = head

    @classmethod
    def from_forest(cls, forest: Forest, *preprocess: Step) -> "TreeModel":
        """Build the raw sums of `forest`, whose library applies `preprocess` to each value."""
        # A forest without splits still reads column 0, at its leaves.
        columns = np.unique(forest.feature[forest.is_split]) if forest.is_split.any() else [0]
        reindexed = replace(forest, feature=np.searchsorted(columns, forest.feature))
        return cls(np.asarray(columns), Sequential(*preprocess), reindexed, Sequential())

    @property
    def sums_are_exact(self) -> bool:
        return self.forest.sums_are_exact

    def compute_outputs(self, values: Tensor) -> Tensor:
        return self._apply_head(self.forest.compute_sums(self._prepare_inputs(values)), like=values)

    def evaluate_swaps(
        self, start: Tensor, point: Tensor, groups: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, Tensor]:
        inputs = self._prepare_inputs(start), self._prepare_inputs(point)
        rows, swapped_groups, sums = self.forest.evaluate_swaps(*inputs, groups)
        return rows, swapped_groups, self._apply_head(sums, like=point)

    def generate_check_inputs(self, n_features: int) -> np.ndarray:
        """Generate rows whose values equal the split thresholds, or differ by a rounding error."""
        rng = np.random.default_rng(0)
        rows = np.zeros((_CHECK_ROW_COUNT, n_features))
        splits = np.flatnonzero(np.abs(self.forest.threshold) < np.finfo(np.float32).max)
        for row in rows:
            splits = rng.permutation(splits)
            thresholds = self.forest.threshold[splits]
            jitter = rng.choice([-1e-7, 0, 1e-9, 1e-7], len(splits)) * np.abs(thresholds)
            row[self.columns[self.forest.feature[splits]]] = thresholds + jitter
        return rows

    def _forward(self, x: Tensor) -> Tensor:
        columns = torch.as_tensor(self.columns, device=x.device)
        return self.compute_outputs(x.index_select(1, columns))

    def _prepare_inputs(self, values: Tensor) -> np.ndarray:
        return self.preprocess(values.detach().cpu()).contiguous().numpy()

    def _apply_head(self, sums: np.ndarray, like: Tensor) -> Tensor:
        if not len(sums):  # Some steps reject an empty batch.
            return self._apply_head(np.zeros((1, sums.shape[1])), like)[:0]
        return self.head(torch.from_numpy(sums)).to(like.dtype).to(like.device)


def round_to_float32(values: Tensor) -> Tensor:
    """Round `values` as the libraries do that compare in float32."""
    # Cast in NumPy: PyTorch's downcasts are suppressed while a model is upcast to float64.
    return torch.from_numpy(values.numpy().astype(np.float32, copy=False))


def extract_tree_model(sequence: Sequential) -> TreeModel | None:
    """Fuse `sequence` into one tree model, if only trees and column-wise steps read its input."""
    for index, step in enumerate(sequence.steps):
        model = _merge_branches(step.branches) if isinstance(step, Concatenate) else step
        if isinstance(model, TreeModel):
            prefix, suffix = sequence.split_around(index)
            if (restriction := prefix.restrict_outputs(model.columns)) is None:
                return None
            columns, steps = restriction
            return TreeModel(columns, steps + model.preprocess, model.forest, model.head + suffix)
    return None


def _merge_branches(branches: Sequence[Sequential]) -> TreeModel | None:
    models = list(filter(None, map(extract_tree_model, branches)))
    if len(models) < len(branches):
        return None
    input_widths = [len(model.columns) for model in models]
    output_widths = [model.forest.value.shape[1] for model in models]
    return TreeModel(
        np.concatenate([model.columns for model in models]),
        build_blockwise([model.preprocess for model in models], input_widths),
        Forest.from_forests([model.forest for model in models], input_widths),
        build_blockwise([model.head for model in models], output_widths),
    )
