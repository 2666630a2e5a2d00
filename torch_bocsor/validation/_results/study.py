"""The result of `cross_explain` and of `confirm_model`."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from torch_bocsor._data.inputs import AttributionMap, flatten_maps
from torch_bocsor._data.labels import TaskName
from torch_bocsor._utils.docstrings import fill_doc
from torch_bocsor._utils.handles import LocalHandle
from torch_bocsor.validation._compare import Measure, compute_agreement
from torch_bocsor.validation._design import ALPHA
from torch_bocsor.validation._p_values import PermutationResult
from torch_bocsor.validation._results.deletion import DeletionCurves
from torch_bocsor.validation._results.fold_models import FoldModels
from torch_bocsor.validation._results.metrics import METRIC_TITLES, format_metric
from torch_bocsor.validation._results.plots import draw_predictions, draw_roc_curves, prepare_axes
from torch_bocsor.validation._results.storage import FILE_NAME, read_archive, write_archive

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@fill_doc
@dataclass(frozen=True, repr=False, eq=False)
class Study:
    """The result of `cross_explain` or `confirm_model`: held-out scores, and maps by method name.

    A map has the shape of one row of the inputs. It is a Tensor, a Series if the inputs are a
    DataFrame, or a tuple if they are a tuple.

    Attributes
    ----------
    task : {"classification", "regression"}
        The kind of labels.
    classes : list
        The sorted classes; empty for a regression.
    labels : ndarray or Series of shape (n_samples,)
        Each row's label; a Series if the rows have an index.
    scores : ndarray of shape (n_folds,)
        Each fold's score on its held-out rows.
    metric : {"balanced accuracy", "Pearson r"}
        The name of that score.
    chance : float
        The expected score of a model that ignores its inputs.
    metrics : DataFrame
        The rows `balanced_accuracy` and `auc`, or `r`, `r2` and `mae`, with the columns `estimate`,
        `ci_low` and `ci_high` (a 95% interval) and `baseline`: the score of a constant prediction,
        or with confounds that of a cross-validated linear model of them alone.
    splits : list of (ndarray, ndarray)
        Each fold's training and held-out row indices.
    decision_scores : list of ndarray
        Each fold's outputs for its held-out rows: the predicted quantity, or the log-odds (for a
        model without probabilities, the margin) of the second class. Beyond two classes, there is
        one column for each class against the others. Offsets and scales differ between folds.
    predictions : ndarray or Series of shape (n_samples,)
        Each row's prediction while it was held out; a Series if the rows have an index.
    importance : dict of str to map
        The mean map over the folds. Signed values are averaged before any absolute value or
        clipping at zero.
    statistic : dict of str to map
        The mean of the folds' z values. Haufe's has the sign of the effect.
    effect : map or dict of class to map
        Each feature's partial correlation with the target, given the confounds and strata. It is
        positive where the second of two classes is higher. Beyond two classes, it is a dict with
        one map for each class against the others.
    signed_importance : dict of str to map or dict
        `importance` with the sign of `effect`; beyond two classes, `class_importance` with it.
    class_importance : dict of str to dict of class to map
        Each method's map for each class against the others. Two classes both have `importance`.
    titles : dict of str to str
        Each method's proper name, such as ``"Integrated Gradients"``.
    quantities : dict of str to str
        The name of what each method's map measures, for a colour bar.
    folds : dict of str to Tensor, DataFrame or tuple
        Each fold's own map, of shape (n_folds, ...); zeros for a model with no boundary.
    tests : dict of str to PermutationResult
        With `n_permutations`, each method's p-values.
    score_p : float or None
        With `n_permutations`, the p-value of the held-out predictions.
    caution : str or None
        The sentence that says that the model is no better than chance, if that is so.
    settings : dict of str to str
        A description of how each method ran on the first fold.
    seconds : dict of str to float
        The time that the folds spent on ``"training"`` and ``"explaining"``, for the true labels.
    deletion_curves : DeletionCurves or None
        The last result of :meth:`compute_deletion_curves`.

    Examples
    --------
    %(regression_example)s
    >>> from torch_bocsor import cross_explain
    >>> study = cross_explain(Ridge(), inputs, age, cv=3)
    >>> study.metrics.index.tolist(), int(study.importance["haufe"].argmax())
    (['r', 'r2', 'mae'], 3)
    """

    task: TaskName
    classes: list[Hashable]
    labels: np.ndarray | pd.Series
    scores: np.ndarray
    metric: str
    chance: float
    metrics: pd.DataFrame
    splits: list[tuple[np.ndarray, np.ndarray]]
    decision_scores: list[np.ndarray]
    predictions: np.ndarray | pd.Series
    importance: dict[str, AttributionMap]
    statistic: dict[str, AttributionMap]
    effect: "AttributionMap | dict[Hashable, AttributionMap]"
    signed_importance: "dict[str, AttributionMap | dict[Hashable, AttributionMap]]"
    class_importance: dict[str, dict[Hashable, AttributionMap]]
    titles: dict[str, str]
    quantities: dict[str, str]
    folds: dict[str, AttributionMap]
    tests: dict[str, PermutationResult]
    score_p: float | None
    caution: str | None
    settings: dict[str, str]
    seconds: dict[str, float]
    _group_ids: np.ndarray | None
    _description: str
    _fold_models: LocalHandle[FoldModels] = field(
        default_factory=LocalHandle, metadata={"is_transient": True}
    )
    deletion_curves: DeletionCurves | None = None

    @property
    def models(self) -> list[Any]:
        """A list of each fold's trained model; empty for a study that was loaded or unpickled.

        A model that cannot be pickled is None if it came from a worker or a checkpoint.
        """
        return self._fold_models.value.models if self._fold_models.value else []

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

    def describe(self) -> str:
        """Write a paragraph for the Methods section of a paper.

        Returns
        -------
        str
            The settings, the score and the citations.
        """
        return self._description

    @fill_doc
    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """Draw the mean ROC curve of the folds, or the predictions against the labels.

        Parameters
        ----------
        %(ax)s

        Returns
        -------
        %(figure)s
        """
        figure, ax = prepare_axes(ax)
        labels = np.asarray(self.labels)
        if self.task == "regression":
            draw_predictions(ax, labels.astype(float), np.asarray(self.predictions), self.metrics)
        else:
            folds = zip(
                (labels[test] for _, test in self.splits), self.decision_scores, strict=True
            )
            draw_roc_curves(ax, self.classes, list(folds), self.metrics)
        return figure

    @fill_doc
    def compute_deletion_curves(
        self, fractions: Sequence[float] | None = None, *, seed: int = 0
    ) -> DeletionCurves:
        """Score each fold's held-out rows as its map's top features are set to the training mean.

        No row both ranks the features and is scored. With ``explain_on="held_out"``, the models are
        therefore explained again, on their training rows. After :func:`confirm_model`, each half
        of the rows gives the map and the mean for the other half.

        Parameters
        ----------
        %(fractions)s
        %(order_seed)s

        Returns
        -------
        DeletionCurves
            The mean curves of the folds. The study keeps them as `deletion_curves`.

        Raises
        ------
        ValueError
            If the study has no models, or they or the inputs have been modified since.

        Examples
        --------
        %(regression_example)s
        >>> from torch_bocsor import cross_explain
        >>> str(cross_explain(Ridge(), inputs, age, cv=3).compute_deletion_curves().areas.idxmax())
        'random'
        """
        if self._fold_models.value is None:
            raise ValueError(
                "A loaded or unpickled study has no models or inputs. Call "
                "`compute_deletion_curves` before `save`, and read `deletion_curves` after loading."
            )
        maps = {name: flatten_maps(values, 1) for name, values in self.folds.items()}
        curves = self._fold_models.value.compute_deletion_curves(maps, self.titles, fractions, seed)
        object.__setattr__(self, "deletion_curves", curves)
        return curves

    def save(self, output_directory: str | PathLike[str], *, overwrite: bool = False) -> Path:
        """Write everything but the models and the inputs to `study.zip`, for :func:`load_study`.

        The file appears whole or not at all, and other files in the directory are not touched.

        Parameters
        ----------
        output_directory : path-like
            The directory, which is created if it does not exist.
        overwrite : bool, default=False
            Whether to replace a study that is already there.

        Returns
        -------
        pathlib.Path
            The path of the file.

        Raises
        ------
        FileExistsError
            If the directory holds a study, and `overwrite` is False.
        """
        return write_archive(self, Path(output_directory).expanduser(), overwrite)

    def __repr__(self) -> str:
        first, *others = self.metrics.index
        details = [f"{len(self.scores)} folds" if len(self.scores) > 1 else "independent samples"]
        details += [] if self.score_p is None else [f"p = {self.score_p:.3g}"]
        scores = [f"{METRIC_TITLES[name]} {format_metric(self.metrics, name)}" for name in others]
        lines = [f"Study: held-out {self.metric} {format_metric(self.metrics, first, *details)}"]
        lines += [f"  {line}" for line in (", ".join(scores), self.caution) if line]
        unit = "features" if self._group_ids is None else "groups of features"
        for name, importance in self.importance.items():
            lines.append(f"  {name}: {len(self._take_group_values(importance)):,} {unit}")
            if name in self.tests:
                is_significant = self._take_group_values(self.tests[name].p_fwe) <= ALPHA
                lines[-1] += f", {int(is_significant.sum()):,} with family-wise p <= {ALPHA}"
                for level, table in self.tests[name].levels.items():
                    lines[-1] += f"; {level}: {(table.p_fwe <= ALPHA).sum():,} of {len(table):,}"
        return "\n".join(lines)

    def _take_group_values(self, values: AttributionMap) -> np.ndarray:
        """Return one value per group, so that an edge's two entries in a matrix count once."""
        flat = flatten_maps(values).cpu().numpy()
        if self._group_ids is None:
            return flat
        return flat[np.unique(self._group_ids, return_index=True)[1]]


@fill_doc
def load_study(path: str | PathLike[str]) -> Study:
    """Read a study that :meth:`Study.save` wrote. No code is run from the file.

    Parameters
    ----------
    path : path-like
        The directory that was passed to `Study.save`, or the file in it.

    Returns
    -------
    Study
        The study without its `models`, and with every tensor on the CPU.

    Raises
    ------
    FileNotFoundError
        If there is no study at `path`.
    ValueError
        If the file is damaged, or a newer release wrote it in a newer format.

    Examples
    --------
    %(regression_example)s
    >>> import tempfile
    >>> from torch_bocsor import cross_explain, load_study
    >>> study = cross_explain(Ridge(), inputs, age, cv=3)
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     load_study(study.save(directory)).metrics.equals(study.metrics)
    True
    """
    path = Path(path).expanduser()
    record_types = [Study, PermutationResult, DeletionCurves]
    return read_archive(path / FILE_NAME if path.is_dir() else path, record_types)
