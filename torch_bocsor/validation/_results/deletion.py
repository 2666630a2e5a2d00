"""Deletion curves: a model's held-out score as each map's top features are replaced by the mean."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd
import torch
from scipy.integrate import trapezoid
from torch import Tensor

from torch_bocsor._data.inputs import FlatInputs, ForwardArgs, InputData, InputSpec
from torch_bocsor._data.tensors import Array, promote_to_float32, take_rows
from torch_bocsor._model.interface import ForwardFunc, prepare_inputs
from torch_bocsor._model.outputs import OutputTransform, check_no_nan, predict_classes
from torch_bocsor._model.runner import ModelRunner, prepare_model
from torch_bocsor._model.targets import Labels
from torch_bocsor._utils.docstrings import fill_doc
from torch_bocsor.validation._problem import AttributionProblem
from torch_bocsor.validation._results.metrics import METRIC_TITLES, compute_score
from torch_bocsor.validation._results.plots import draw_deletion_curves, prepare_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

RANDOM_ORDER_COUNT = 10
"""The number of random orders that a curve averages, over all folds together."""

_DEFAULT_FRACTIONS = (0.001, 0.003, 0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.8, 0.9)


@fill_doc
@dataclass(frozen=True, repr=False, eq=False)
class DeletionCurves:
    """The held-out score without each method's top features. A faithful map's curve falls first.

    Attributes
    ----------
    scores : DataFrame of shape (n_fractions, n_methods + 1)
        One row per fraction of the features removed; one column per method, and ``"random"``.
    metric : {"balanced accuracy", "Pearson r"}
        The name of the score.
    titles : dict of str to str
        Each method's name in the legend.

    Examples
    --------
    %(regression_example)s
    >>> from torch_bocsor import cross_explain
    >>> curves = cross_explain(Ridge(), inputs, age, cv=3).compute_deletion_curves([0.5])
    >>> curves.scores.index.tolist()
    [0.0, 0.5, 1.0]
    """

    scores: pd.DataFrame
    metric: str
    titles: dict[str, str]

    @property
    def areas(self) -> pd.Series:
        """A Series of the area under each curve: its mean score. Lower is more faithful."""
        areas = trapezoid(self.scores, self.scores.index, axis=0)
        return pd.Series(areas, self.scores.columns, name="area")

    @fill_doc
    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """Draw the curves, with their areas in the legend.

        Parameters
        ----------
        %(ax)s

        Returns
        -------
        %(figure)s
        """
        figure, ax = prepare_axes(ax)
        titles = self.titles | {"random": "Random order"}
        names = [f"{titles[str(name)]} (area {area:z.2f})" for name, area in self.areas.items()]
        draw_deletion_curves(ax, self.scores, names, self.metric)
        return figure

    def __repr__(self) -> str:
        areas = self.areas.round(3).to_string()
        return f"DeletionCurves: area under the {self.metric} (lower is more faithful)\n{areas}"


@dataclass(frozen=True)
class FeatureDeleter:
    """A model, and the mean of the rows that its maps were computed from."""

    forward_func: ForwardFunc
    spec: InputSpec
    mean: Tensor
    group_ids: np.ndarray
    output_transform: OutputTransform
    is_regression: bool

    @classmethod
    def from_problem(cls, problem: AttributionProblem) -> Self:
        data = problem.data
        return cls(
            problem.forward_func,
            data.spec,
            _compute_mean(data),
            problem.feature_group_ids,
            problem.output_transform,
            problem.is_regression,
        )

    def is_reference(self, inputs: InputData) -> bool:
        """Return whether `inputs` has bitwise the mean of the rows that the maps came from."""
        mean = _compute_mean(prepare_inputs(inputs, self.spec, self.forward_func))
        return torch.equal(mean.to(self.mean), self.mean)

    def compute_curves(
        self,
        maps: dict[str, Tensor],
        titles: dict[str, str],
        inputs: InputData,
        labels: Array,
        fractions: Sequence[float] | None,
        rng: np.random.Generator,
        random_count: int = RANDOM_ORDER_COUNT,
        additional_forward_args: object = None,
    ) -> DeletionCurves:
        """Score `inputs` without the top features of each flat map, and of random orders."""
        if "random" in maps:
            raise ValueError("`methods` has the name 'random', which is that of the random order.")
        group_count = int(self.group_ids.max()) + 1
        counts = _count_removed(fractions, group_count)
        data = prepare_inputs(inputs, self.spec, self.forward_func)
        parsed = Labels.from_arguments(
            labels,
            data,
            self.forward_func,
            "regression" if self.is_regression else "classification",
        )
        ranks = self._rank_features(list(maps.values()), random_count, rng)
        forward_args = ForwardArgs(additional_forward_args, len(data))
        with prepare_model(self.forward_func, data, forward_args) as model:
            indices = parsed.to_class_indices(self.forward_func, model.probe.n_outputs)
            predictions = self._predict_masked(model, data.flat, ranks, counts)
        targets = np.asarray(parsed.values if self.is_regression else indices)
        if self.is_regression:
            # Rounding varies between equal rows of a batch, and Pearson's r would amplify it.
            rounding = 4 * np.finfo(predictions.dtype).eps * np.abs(predictions[0]).max()
            predictions[np.ptp(predictions, axis=1) <= rounding + 1e-5 * np.ptp(predictions[0])] = 0
        values = [compute_score(targets, row, self.is_regression) for row in predictions]
        scores = np.reshape(values, (len(ranks), len(counts)))
        columns = dict(zip(maps, scores, strict=False)) | {"random": scores[len(maps) :].mean(0)}
        table = pd.DataFrame(columns, pd.Index(counts / group_count, name="fraction_removed"))
        metric = METRIC_TITLES["r" if self.is_regression else "balanced_accuracy"]
        return DeletionCurves(table, metric, titles)

    def _rank_features(
        self, maps: list[Tensor], random_count: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Return the (orders, features) rank of each feature's group. Ties are in random order."""
        representatives = np.unique(self.group_ids, return_index=True)[1]
        shuffled = rng.permutation(len(representatives))
        ranks = np.empty((len(maps) + random_count, len(shuffled)), dtype=np.int32)
        for row, values in zip(ranks, maps, strict=False):
            importance = values.numpy(force=True)[representatives[shuffled]]
            row[shuffled[np.argsort(-importance, kind="stable")]] = np.arange(len(row))
        for row in ranks[len(maps) :]:
            row[:] = rng.permutation(len(row))
        return ranks.take(self.group_ids, axis=1)

    def _predict_masked(
        self, model: ModelRunner, flat: Tensor, ranks: np.ndarray, counts: np.ndarray
    ) -> np.ndarray:
        """Return (orders * counts, rows) predictions, each without the features of lower rank."""
        batch_size, mean = model.estimate_input_batch_size(flat), model.to_device(self.mean)
        device_ranks = torch.as_tensor(ranks, device=model.device)
        thresholds = torch.as_tensor(counts.astype(ranks.dtype), device=model.device)
        # Small tensors that outlived each large batch would keep the allocator from reusing it.
        dtype = model.dtype if self.is_regression else torch.int64
        predictions = mean.new_empty(len(ranks), len(counts), len(flat), dtype=dtype)
        row_count = -(-len(flat) // -(-len(flat) // batch_size))
        for first in range(0, len(flat), row_count):
            indices = model.arange(first, min(first + row_count, len(flat)))
            rows, size = model.to_device(take_rows(flat, indices)), batch_size // len(indices)
            tiles = predictions[..., first : first + row_count].split(size, dim=1)
            chunks = zip(thresholds.split(size), tiles, strict=True)
            for (order_index, order), (chunk, tile) in product(enumerate(device_ranks), chunks):
                is_kept = (order >= chunk[:, None, None]).to(rows.dtype)  # (counts, 1, features)
                # Exact for weights of 0 and 1, and several times as fast as `torch.where`.
                batch = torch.lerp(mean, rows, is_kept).flatten(0, 1)
                outputs = model(batch, batch_indices := indices.repeat(len(chunk)))
                check_no_nan(outputs, batch_indices)
                classes = predict_classes(self.output_transform.to_scores(outputs))
                values = outputs[:, 0] if self.is_regression else classes
                tile[order_index] = values.view(len(chunk), -1)
        return predictions.flatten(0, 1).cpu().numpy()


def _compute_mean(data: FlatInputs) -> Tensor:
    return data.flat.mean(dim=0, dtype=promote_to_float32(data.flat.dtype))


def _count_removed(fractions: Sequence[float] | None, group_count: int) -> np.ndarray:
    """Return the distinct numbers of groups to remove, from none to all."""
    values = np.asarray(_DEFAULT_FRACTIONS if fractions is None else fractions)
    if values.ndim != 1 or values.dtype.kind not in "iuf" or not np.all(abs(values - 0.5) <= 0.5):
        raise ValueError(f"`fractions` is {fractions!r}, but must list numbers from 0 to 1.")
    return np.union1d([0, group_count], np.rint(values * group_count).astype(int))
