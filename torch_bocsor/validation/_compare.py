"""`compare`: the global maps of several methods for one model, and their agreement."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import TYPE_CHECKING, Literal

import numpy as np
import pandas as pd

from torch_bocsor._data.inputs import AttributionMap, InputData, flatten_maps
from torch_bocsor._data.labels import TaskName
from torch_bocsor._data.tensors import Array
from torch_bocsor._model.interface import ForwardFunc
from torch_bocsor._utils.checks import check_choice, check_count
from torch_bocsor._utils.docstrings import fill_doc
from torch_bocsor._utils.handles import LocalHandle
from torch_bocsor._utils.messages import warn
from torch_bocsor.validation._attribution import SignedAttribution
from torch_bocsor.validation._captum import lacks_gradient
from torch_bocsor.validation._methods import METHOD_CLASSES, Methods, create_runners, parse_methods
from torch_bocsor.validation._problem import AttributionProblem
from torch_bocsor.validation._results.deletion import DeletionCurves, FeatureDeleter
from torch_bocsor.validation._results.description import create_titles

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Measure = Literal["pearson", "spearman", "top_k"]

_MEASURE_TITLES = {
    "pearson": "Pearson r",
    "spearman": "Spearman ρ",
    "top_k": "Share of top features",
}
_DEFAULT_METHODS = ("bocsor", "expected_bocsor", "haufe", "integrated_gradients", "gradient_shap")


@fill_doc
@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """The result of `compare`: each method's map and time, by method name.

    A map has the shape of one row of the inputs, and is a Series if they are a DataFrame.

    Attributes
    ----------
    importance : dict of str to Tensor, Series or tuple
        Each method's map.
    statistic : dict of str to Tensor, Series or tuple
        Each method's map of test statistics, as z values. It is what `permutation_test` tests.
    mean_absolute : dict of str to Tensor, Series or tuple
        For Captum's methods, the customary but noisier mean of absolute attributions.
    seconds : dict of str to float
        Wall-clock times.
    settings : dict of str to str
        A description of how each method ran.
    titles : dict of str to str
        Each method's proper name.
    quantities : dict of str to str
        The name of what each method's map measures.

    Examples
    --------
    %(classification_example)s
    >>> from torch_bocsor import compare
    >>> compare(lambda x: x[:, 7] - 1.5, inputs, labels, "haufe").importance["haufe"].shape
    torch.Size([10])
    """

    importance: dict[str, AttributionMap]
    statistic: dict[str, AttributionMap]
    mean_absolute: dict[str, AttributionMap]
    seconds: dict[str, float]
    settings: dict[str, str]
    titles: dict[str, str]
    quantities: dict[str, str]
    findings: dict[str, SignedAttribution]
    _group_ids: np.ndarray | None
    _deleter: LocalHandle[FeatureDeleter] = field(default_factory=LocalHandle)

    @fill_doc
    def agreement(self, measure: Measure = "pearson", *, k: int | None = None) -> pd.DataFrame:
        """Measure the similarity of the methods' maps.

        Parameters
        ----------
        %(measure)s

        Returns
        -------
        %(agreement)s
        """
        return compute_agreement(self.importance, self._group_ids, measure, k)

    @fill_doc
    def compute_deletion_curves(
        self,
        test_inputs: InputData,
        test_labels: Array,
        fractions: Sequence[float] | None = None,
        *,
        additional_forward_args: object = None,
        seed: int = 0,
    ) -> DeletionCurves:
        """Score the model on test data as each map's top features are set to their mean.

        Parameters
        ----------
        test_inputs : Tensor, ndarray, DataFrame or tuple of them
            Rows that served neither to train the model nor to compute the maps. The mean is that of
            the `inputs` of `compare`.
        test_labels : array-like of shape (n_test_samples,)
            Each test row's class or continuous target.
        %(fractions)s
        %(additional_forward_args)s
        %(order_seed)s

        Returns
        -------
        DeletionCurves
            One curve per method, and one for a random order.

        Raises
        ------
        ValueError
            If `test_inputs` are the rows that were explained, or the comparison was unpickled.

        Examples
        --------
        >>> import torch
        >>> from torch_bocsor import compare
        >>> inputs = torch.randn(300, 5, generator=torch.Generator().manual_seed(0))
        >>> labels = inputs[:, 1] > 0
        >>> result = compare(lambda x: x[:, 1], inputs[:200], labels[:200], "haufe")
        >>> result.compute_deletion_curves(inputs[200:], labels[200:]).scores["haufe"].tolist()
        [1.0, 0.5, 0.5, 0.5, 0.5, 0.5]
        """
        if (deleter := self._deleter.value) is None:
            raise ValueError("An unpickled comparison has no model. Call `compare` again.")
        if deleter.is_reference(test_inputs):
            raise ValueError(
                "`test_inputs` holds the rows that `compare` explained, which would favour a map "
                "that fits their noise. Pass other rows."
            )
        return deleter.compute_curves(
            {name: item.importance for name, item in self.findings.items()},
            self.titles,
            test_inputs,
            test_labels,
            fractions,
            np.random.default_rng(seed),
            additional_forward_args=additional_forward_args,
        )

    @fill_doc
    def plot(self, measure: Measure = "pearson", *, k: int | None = None) -> "Figure":
        """Draw :meth:`agreement` beside each method's time.

        Parameters
        ----------
        %(measure)s

        Returns
        -------
        %(figure)s
        """
        import matplotlib.pyplot as plt

        table = self.agreement(measure, k=k)
        n_methods, seconds = len(table), list(self.seconds.values())
        figure, (table_axes, time_axes) = plt.subplots(
            ncols=2,
            figsize=(5.5 + 0.65 * n_methods, 1.9 + 0.5 * n_methods),
            width_ratios=(0.65 * n_methods, 2.6),
            sharey=True,
            layout="constrained",
        )
        _draw_agreement(table_axes, table)
        table_axes.set_title(_MEASURE_TITLES[measure])
        bars = time_axes.barh(range(n_methods), seconds, height=0.6, color="0.45")
        time_axes.bar_label(bars, fmt="{:,.3f}", padding=3)
        time_axes.set(title="Seconds", xlim=(0, 1.35 * max(seconds)), xticks=[])
        time_axes.spines[["top", "right", "bottom"]].set_visible(False)
        return figure

    def __repr__(self) -> str:
        table = self.agreement().round(2).assign(seconds=self.seconds).round(3)
        return f"Comparison (Pearson r)\n{table.to_string()}"


@fill_doc
def compare(
    forward_func: ForwardFunc,
    inputs: InputData,
    labels: "Array | None",
    methods: Methods | None = None,
    *,
    feature_mask: "InputData | None" = None,
    additional_forward_args: object = None,
    task: TaskName | None = None,
    show_progress: bool = False,
) -> Comparison:
    """Compute one global map per method, from the same model and data.

    Captum's methods get the data's mean, or rows of the data, as their baseline. They explain each
    row's own class against the others, and the rows are averaged before any absolute value is
    taken. For a regression, the rows are signed by their centred label. Random draws are seeded.

    Parameters
    ----------
    %(forward_func)s
    %(inputs)s
    labels : array-like of shape (n_samples,) or None
        Each row's class or continuous target, as for `BoCSoR`. None uses the model's predictions.
    methods : str, list of str or dict, optional
        By default ``"bocsor"``, ``"expected_bocsor"``, ``"haufe"``, ``"integrated_gradients"`` and
        ``"gradient_shap"``; the last two only if the model has a gradient. Also available, and much
        slower, are ``"kernel_shap"``, ``"feature_ablation"`` and ``"feature_permutation"``. A dict
        maps names of your own to any of these, to a Captum object built on the same model, or to a
        pair of such an object and a dict of options for its ``attribute``.
    %(feature_mask)s
    %(additional_forward_args)s
    %(model_task)s
    %(show_progress)s

    Returns
    -------
    Comparison
        Each method's map, in the shape of one row, and its time.

    Examples
    --------
    >>> import torch
    >>> from torch_bocsor import compare
    >>> inputs = torch.randn(200, 5, generator=torch.Generator().manual_seed(0))
    >>> def model(x):
    ...     return x @ torch.tensor([0.0, 3.0, 0.0, 1.0, 0.0])
    >>> result = compare(model, inputs, model(inputs) > 0)
    >>> {int(importance.argmax()) for importance in result.importance.values()}
    {1}
    >>> result.agreement().shape
    (5, 5)
    """
    problem = AttributionProblem.from_arguments(
        forward_func,
        inputs,
        labels,
        feature_mask=feature_mask,
        task=task,
        additional_forward_args=additional_forward_args,
        show_progress=show_progress,
    )
    if methods is None:
        methods = _select_default_methods(problem)
    attributions, seconds = {}, {}
    for name, runner in create_runners(parse_methods(methods), problem).items():
        start_time = perf_counter()
        attributions[name] = runner()
        seconds[name] = perf_counter() - start_time
    to_map = problem.data.spec.to_attribution_map
    return Comparison(
        importance={name: to_map(item.importance) for name, item in attributions.items()},
        statistic={name: to_map(item.statistic) for name, item in attributions.items()},
        mean_absolute={
            name: to_map(item.mean_absolute)
            for name, item in attributions.items()
            if item.mean_absolute is not None
        },
        seconds=seconds,
        settings={name: item.settings for name, item in attributions.items()},
        titles=create_titles({name: item.method_name for name, item in attributions.items()}),
        quantities={name: item.quantity for name, item in attributions.items()},
        findings=attributions,
        _group_ids=problem.group_ids,
        _deleter=LocalHandle(FeatureDeleter.from_problem(problem)),
    )


def _select_default_methods(problem: AttributionProblem) -> list[str]:
    skipped = [name for name in _DEFAULT_METHODS if lacks_gradient(METHOD_CLASSES[name], problem)]
    if skipped:
        warn(
            f"`forward_func` has no gradient, so {' and '.join(skipped)} are left out. "
            "Pass `methods` to choose others, such as 'kernel_shap' or 'feature_ablation'."
        )
    return [name for name in _DEFAULT_METHODS if name not in skipped]


def compute_agreement(
    maps: dict[str, AttributionMap], group_ids: np.ndarray | None, measure: Measure, k: int | None
) -> pd.DataFrame:
    """Return the methods × methods table of `Comparison.agreement`."""
    check_choice(measure, tuple(_MEASURE_TITLES), "measure")
    # (features, methods)
    table = pd.DataFrame({name: flatten_maps(item).cpu().double() for name, item in maps.items()})
    if group_ids is not None:
        table = table.groupby(group_ids).first()
    if measure != "top_k":
        return table.corr(method=measure)
    k = max(1, round(len(table) / 20)) if k is None else check_count(k, "k")
    if k > len(table):
        raise ValueError(f"`k` is {k}, but the maps have only {len(table)} features or groups.")
    probabilities = table.abs().apply(_compute_top_k_probability, k=k)
    overlap = (probabilities.T @ probabilities / k).mask(np.eye(len(maps), dtype=bool), 1.0)
    is_varying = (table.nunique() > 1).to_numpy()
    return overlap.where(np.outer(is_varying, is_varying))


def _compute_top_k_probability(values: pd.Series, k: int) -> pd.Series:
    """Return each feature's probability of being in the top `k` if ties were broken at random."""
    min_ranks = values.rank(ascending=False, method="min")
    max_ranks = values.rank(ascending=False, method="max")
    return ((k - min_ranks + 1) / (max_ranks - min_ranks + 1)).clip(0, 1)


def _draw_agreement(axes: "Axes", table: pd.DataFrame) -> None:
    axes.imshow(table, cmap="RdBu_r", vmin=-1, vmax=1, aspect="auto")
    for (row, column), value in np.ndenumerate(table.to_numpy()):
        text = "n/a" if np.isnan(value) else f"{value:.2f}"
        color = "white" if abs(value) > 0.6 else "black"
        axes.text(column, row, text, color=color, ha="center", va="center")
    ticks, names = range(len(table)), list(table.index)
    axes.set_xticks(ticks, names, rotation=35, ha="right", rotation_mode="anchor", parse_math=False)
    axes.set_yticks(ticks, names, parse_math=False)
