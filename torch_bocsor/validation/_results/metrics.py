"""Held-out scores with confidence intervals and baselines, and the rule for a model at chance."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from torch_bocsor.validation._design import ALPHA, Design
from torch_bocsor.validation._inference.confounds import Confounds
from torch_bocsor.validation._splits import Fold, create_folds

METRIC_TITLES = {
    "balanced_accuracy": "balanced accuracy",
    "auc": "AUC",
    "r": "Pearson r",
    "r2": "R²",
    "mae": "mean absolute error",
}
FOLD_VARIANCE_FACTORS = {"balanced_accuracy": 1.75, "auc": 1.75, "r": 2, "r2": 2, "mae": 1.25}
"""Each row also trains the other folds' models, which correlates the folds' errors. That multiplies
the variance of a score by 1 (a stable model) to 2 (a linear model of noise). These values keep the
coverage near 95% in small studies; `benchmarks/quality/intervals.py` measures it."""

_BASELINE_FOLD_COUNT = 5


class HeldOutOutputs(NamedTuple):
    """One model's outputs for the rows at `indices`."""

    indices: np.ndarray
    predictions: np.ndarray
    decision_scores: np.ndarray


class _Estimate(NamedTuple):
    value: float
    influences: np.ndarray
    """The derivative of `value` with respect to the weight of each held-out row."""


def compute_score(labels: np.ndarray, predictions: np.ndarray, is_regression: bool) -> float:
    """Return the balanced accuracy, or Pearson's r, which is 0 if either side is constant."""
    return (_estimate_r if is_regression else _estimate_accuracy)(labels, predictions).value


def compute_metrics(
    design: Design, confounds: Confounds, folds: list[Fold], outputs: list[HeldOutOutputs]
) -> pd.DataFrame:
    """Return the table `Study.metrics`.

    The variance is that of a bootstrap over groups, to first order. It then has a closed form, the
    sum of the groups' squared influences, and no resample can lack a class.
    """
    groups = design.group_codes[np.concatenate([item.indices for item in outputs])]
    degrees_of_freedom = max(design.n_groups - 1, 1)
    quantile = stats.t.isf(ALPHA / 2, degrees_of_freedom)
    baselines = _estimate_metrics(design, _predict_baseline(design, confounds, folds))
    rows = {}
    for name, (value, influences) in _estimate_metrics(design, outputs).items():
        error = float(np.linalg.norm(np.bincount(groups, influences)))
        factor = FOLD_VARIANCE_FACTORS[name] if len(folds) > 1 else 1
        factor *= design.n_groups / degrees_of_freedom
        interval = _compute_interval(name, value, error, quantile * factor**0.5, design)
        rows[name] = value, *interval, baselines[name].value
    return pd.DataFrame.from_dict(
        rows, "index", float, ["estimate", "ci_low", "ci_high", "baseline"]
    )


def format_metric(metrics: pd.DataFrame, name: str, *details: str) -> str:
    """Return a text such as "0.81 (95% CI 0.74 to 0.87)", with `details` in the parentheses."""
    value, low, high, _ = (format_score(name, value) for value in metrics.loc[name])
    return f"{value} ({'; '.join([f'{1 - ALPHA:.0%} CI {low} to {high}', *details])})"


def format_score(name: str, value: float) -> str:
    if name == "mae":  # in the labels' units
        return np.format_float_positional(value, 3, fractional=False, trim="-")
    return f"{value:z.2f}"


def describe_caution(
    metrics: pd.DataFrame, chance: float, score_p: float | None, n_permutations: int
) -> str | None:
    """Return the sentence that says that the model is no better than chance, if it is not."""
    name = metrics.index[0]
    details, exceeds_chance = [], metrics.ci_low[name] > chance
    if score_p is not None and 1 + n_permutations >= 1 / ALPHA:
        details, exceeds_chance = [f"p = {score_p:.2g}"], score_p <= ALPHA
    score = f"The held-out {METRIC_TITLES[name]} is {format_metric(metrics, name, *details)}"
    if not exceeds_chance or metrics.estimate[name] <= chance:
        return f"{score}, no better than chance ({chance:.2g}), so the maps may describe noise."
    if name == "r" and metrics.estimate["r2"] <= 0:
        return (
            f"{score}, but R² is {format_metric(metrics, 'r2')}, no better than chance: the mean "
            "label has a smaller squared error, so the maps may describe noise."
        )
    return None


def _estimate_metrics(design: Design, outputs: list[HeldOutOutputs]) -> dict[str, _Estimate]:
    """Compare outputs only within a fold, since each model has its own offset and scale."""
    labels = design.labels
    if design.task == "classification":
        targets = design.encode_targets(design.label_codes) > 0
        accuracies = [_estimate_accuracy(labels[rows], values) for rows, values, _ in outputs]
        areas = [_estimate_auc(targets[rows], scores) for rows, _, scores in outputs]
        return {"balanced_accuracy": _average_folds(accuracies), "auc": _average_folds(areas)}
    correlations = []
    for rows, values, _ in outputs:
        r, influences = _estimate_r(labels[rows], values)
        # As in Fisher's variance of r, a fold has three degrees of freedom fewer than groups.
        count = len(np.unique(design.group_codes[rows]))
        correlations.append(_Estimate(r, influences / max(1 - 3 / count, 1 / 3) ** 0.5))
    indices, predictions, _ = map(np.concatenate, zip(*outputs, strict=True))
    observed = labels[indices].astype(float)
    errors, deviations = np.abs(predictions - observed), (observed - observed.mean()) ** 2
    unexplained = (errors**2).sum() / deviations.sum()
    return {
        "r": _average_folds(correlations),
        "r2": _Estimate(1 - unexplained, (unexplained * deviations - errors**2) / deviations.sum()),
        "mae": _Estimate(errors.mean(), (errors - errors.mean()) / len(errors)),
    }


def _average_folds(folds: list[_Estimate]) -> _Estimate:
    """Average the folds. A row also adds weight to its fold, which may consist of one group."""
    mean = float(np.mean([fold.value for fold in folds]))
    parts = [influences + (value - mean) / len(influences) for value, influences in folds]
    return _Estimate(mean, np.concatenate(parts) / len(folds))


def _average_classes(labels: np.ndarray, values: np.ndarray) -> _Estimate:
    """Return the mean over classes of each class's mean of `values`."""
    codes = pd.factorize(labels)[0]
    sizes = np.bincount(codes)
    means = np.bincount(codes, values) / sizes
    return _Estimate(float(means.mean()), (values - means[codes]) / sizes[codes] / len(sizes))


def _estimate_accuracy(labels: np.ndarray, predictions: np.ndarray) -> _Estimate:
    return _average_classes(labels, labels == predictions)


def _estimate_auc(targets: np.ndarray, scores: np.ndarray) -> _Estimate:
    """Return the mean AUC of the (rows, targets) indicators, from DeLong's placement values."""
    areas, influences = [], []
    for is_positive, values in zip(targets.T, scores.reshape(targets.shape).T, strict=True):
        placements = np.empty(len(values))
        for rows, signed in (is_positive, values), (~is_positive, -values):
            others = np.sort(signed[~rows])
            ranks = sum(np.searchsorted(others, signed[rows], side) for side in ("left", "right"))
            placements[rows] = ranks / (2 * len(others))
        estimate = _average_classes(is_positive, placements)
        areas.append(estimate.value)
        influences.append(2 * estimate.influences)  # each class's mean is the whole AUC
    return _Estimate(float(np.mean(areas)), np.mean(influences, axis=0))


def _estimate_r(labels: np.ndarray, predictions: np.ndarray) -> _Estimate:
    pair = np.array([labels, predictions], dtype=float)
    if not np.ptp(pair, axis=1).all():
        return _Estimate(0.0, np.zeros(len(labels)))
    x, y = (pair - pair.mean(axis=1, keepdims=True)) / pair.std(axis=1, keepdims=True)
    r = float((x * y).mean().clip(-1, 1))
    return _Estimate(r, (x * y - r * (x**2 + y**2) / 2) / len(x))


def _compute_interval(
    name: str, value: float, error: float, quantile: float, design: Design
) -> tuple[float, float]:
    """Return an interval that is symmetric on a scale on which the metric has no bounds."""
    margins = quantile * error * np.array([-1, 1])
    if name == "r":
        bounded = np.clip(value, -1 + 1e-12, 1 - 1e-12)
        low, high = np.tanh(np.arctanh(bounded) + margins / (1 - bounded**2))
    elif name == "r2":
        low, high = 1 - (1 - value) * np.exp(-margins / ((1 - value) or 1))
    elif name == "mae":
        low, high = value * np.exp(margins / (value or 1))
    else:
        # Wilson's interval. A perfect score shows no variance, so it counts the independent units.
        if error > 1e-9:
            size = value * (1 - value) / error**2
        else:
            units = np.unique(design.compute_unit_codes(), return_index=True)[1]
            class_sizes = np.bincount(design.label_codes[units])
            size = len(class_sizes) * stats.hmean(class_sizes)
        ratio = quantile**2 / size
        radius = (ratio * value * (1 - value) + ratio**2 / 4) ** 0.5
        low, high = ((value + ratio / 2 + np.array([-radius, radius])) / (1 + ratio)).clip(0, 1)
    return min(low, value), max(high, value)


def _predict_baseline(
    design: Design, confounds: Confounds, folds: list[Fold]
) -> list[HeldOutOutputs]:
    """Return the outputs of a linear model of the confounds, or constant ones without any."""
    targets = design.encode_targets(design.label_codes)
    is_regression = design.task == "regression"
    if not confounds:
        scores = [np.tile(targets.mean(axis=0), (len(test), 1)) for _, test in folds]
    elif len(folds) > 1:
        scores = [_regress_targets(design, confounds, targets, fold) for fold in folds]
    else:  # the model was trained elsewhere, so the baseline needs folds of its own
        scores, count = [np.empty_like(targets)], min(_BASELINE_FOLD_COUNT, design.n_groups)
        for fold in create_folds(design, count, np.random.default_rng(0)):
            scores[0][fold.test_indices] = _regress_targets(design, confounds, targets, fold)
    outputs, classes = [], design.classes
    for (_, test), values in zip(folds, scores, strict=True):
        columns = values.argmax(axis=1) if len(classes) > 2 else (values[:, 0] > 0.5).astype(int)
        predictions = values[:, 0] if is_regression else classes[columns]
        outputs.append(HeldOutOutputs(test, predictions, values))
    return outputs


def _regress_targets(
    design: Design, confounds: Confounds, targets: np.ndarray, fold: Fold
) -> np.ndarray:
    """Predict the held-out rows by least squares, with equal weight on every class."""
    (train, test), matrix = fold, confounds.to_matrix()
    codes = design.label_codes[train] * (design.task == "classification")
    weights = 1 / np.bincount(codes)[codes]
    center, mean = (np.average(item[train], 0, weights) for item in (matrix, targets))
    roots = weights[:, None] ** 0.5
    solver = np.linalg.pinv(roots * (matrix[train] - center), rcond=1e-10)
    return mean + (matrix[test] - center) @ (solver @ (roots * (targets[train] - mean)))
