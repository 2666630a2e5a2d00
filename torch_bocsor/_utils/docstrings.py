"""The parts of docstrings that several public objects share."""

import re
from textwrap import indent
from typing import TypeVar

T = TypeVar("T")

_ENTRIES = {
    "forward_func": """
forward_func : callable
    The model: a module, a function, or the result of `from_estimator`. A classifier returns
    logits, log-probabilities or probabilities: one column per class, or a single column for
    class 1 against class 0. A regressor returns one column.""",
    "reference": """
reference : Tensor, ndarray, DataFrame or tuple of them
    The data, of shape (n_samples, ...): one row per scan.""",
    "inputs": """
inputs : Tensor, ndarray, DataFrame or tuple of them
    The data (scikit-learn's ``X``), of shape (n_samples, ...): one row per scan.""",
    "labels": """
labels : array-like of shape (n_samples,)
    Each row's class or continuous target (scikit-learn's ``y``).""",
    "reference_labels": """
labels : array-like of shape (n_samples,), optional
    Each reference row's class (an output column, or a wrapped estimator's own class value)
    or continuous target. By default, the model's predictions.""",
    "k": """
k : int, default=10
    The number of nearest rows of the other class that are a row's partners.""",
    "steps": """
steps : int, default=10
    The number of grid points on the segment from a row to each partner.""",
    "method": """
method : {"auto", "exact", "dense", "gradient"}, default="auto"
    ``"auto"`` is ``"gradient"``, an approximation, where the job's size makes that faster
    and it passes an audit against exact swaps. Otherwise it is ``"exact"``, which takes the
    fastest exact backend. ``"dense"`` always runs the whole model.""",
    "model_task": """
task : {"classification", "regression"}, optional
    The default is regression for a wrapped regressor, and for one output whose `labels` are
    fractional or have more than 20 values.""",
    "recenter": """
recenter : bool, default=False
    If the model predicts under half of some class correctly, explain a boundary midway
    between the classes' mean scores instead of the model's own. Without `labels`, do so
    only if the model predicts a single class. It has no effect on a regression. Set it
    inside `permutation_test`, where a regularised model trained on permuted labels may
    predict the majority class for nearly every row.""",
    "additional_forward_args": """
additional_forward_args : object, optional
    Further arguments of the model, as in Captum. A tensor with one row per sample is
    indexed along with the samples, and anything else is passed unchanged.""",
    "feature_mask": """
feature_mask : Tensor, ndarray, Series or tuple of them, optional
    Integer group ids in the shape of one row, such as those of `space.feature_mask`. A
    group is perturbed as one feature, and each member gets its score.""",
    "show_progress": """
show_progress : bool, default=False
    Whether to show a progress bar.""",
    "explain": """
explain : callable
    ``explain(inputs, labels)`` trains a *new* model, and returns an explainer's result, a
    `Comparison`, or a bare map (a tensor, array or pandas object) of features, regions or
    blocks. It receives copies of the data, in the types given here.""",
    "groups": """
groups : array-like of shape (n_samples,), optional
    Each row's subject, family or run; required if rows are not independent, or they or
    their index repeat. No split divides a group, and a permutation moves its rows that
    share a label together. A training function with a parameter ``groups`` receives those
    of its rows.""",
    "strata": """
strata : array-like of shape (n_samples,) or DataFrame, optional
    Each row's site, sex or bin of motion; one column for each. Splits are balanced over the
    strata, and tests are conditional on them.""",
    "task": """
task : {"classification", "regression"}, optional
    By default an estimator's type decides. Otherwise the labels are continuous if any is
    fractional or they have more than 20 values.""",
    "levels": """
levels : dict, optional
    Sets of features to test as wholes, by name, as `space.get_levels` returns them. Each is
    one label per feature; a (n_features, n_groups) DataFrame of 0 and 1; or, for clusters,
    a SciPy sparse matrix: square for adjacency, or else (n_features, n_nodes), where the
    features that share a node are neighbours.""",
    "cluster_threshold": """
cluster_threshold : float, default=3.1
    The cluster-forming threshold, as a z value.""",
    "n_jobs": """
n_jobs : int, optional
    The number of joblib workers; -1 uses every core. Each fit runs on one thread, so the
    result does not depend on it.""",
    "seed": """
seed : int, default=0
    The seed (``random_state``) of splits and permutations, and of the global generators of
    PyTorch, NumPy and Python during each fit.""",
    "checkpoint_directory": """
checkpoint_directory : path-like, optional
    A directory that keeps each finished fit, so that a rerun repeats only the others. A fit
    is reused only for the same data, settings and code; files that the function opens are
    not compared. The entries are pickles, so use only a directory that you trust.""",
    "measure": """
measure : {"pearson", "spearman", "top_k"}, default="pearson"
    A correlation, or the fraction of their `k` largest absolute values that two maps have
    in common. Features that tie for the last ranks count fractionally.
k : int, optional
    The number of features for ``"top_k"``; by default 5% of them.""",
    "agreement": """
DataFrame of shape (n_methods, n_methods)
    A group of `feature_mask` counts once. A constant map has NaN correlations.""",
    "fractions": """
fractions : sequence of float, optional
    The fractions of the features to remove, besides 0 and 1; by default 14, most of them
    small. A group of `feature_mask` counts as one feature.""",
    "order_seed": """
seed : int, default=0
    The seed of the random orders, which also break ties in a map.""",
    "ax": """
ax : matplotlib.axes.Axes, optional
    The axes to draw into; by default those of a new figure.""",
    "figure": """
matplotlib.figure.Figure
    The figure that holds the plot.""",
    "alfeo": """
Alfeo et al. (2023). From local counterfactuals to global feature importance: efficient,
robust, and model-agnostic explanations for brain connectivity networks.
https://doi.org/10.1016/j.cmpb.2023.107550""",
    "haufe": """
Haufe et al. (2014). On the interpretation of weight vectors of linear models in
multivariate neuroimaging. https://doi.org/10.1016/j.neuroimage.2013.10.067""",
    "nichols": """
Nichols and Holmes (2002). Nonparametric permutation tests for functional neuroimaging: a
primer with examples. https://doi.org/10.1002/hbm.1058""",
    "suppressor_example": """
The second feature only cancels noise in the first. It has a weight, but no pattern.

>>> import torch
>>> signal, noise = torch.tensor([[1.0, 1.0, -1.0, -1.0], [1.0, -1.0, 1.0, -1.0]])
>>> data = torch.stack([signal + noise, noise], dim=1)""",
    "logit_example": """
>>> import torch
>>> def model(x):
...     return x @ torch.tensor([4.0, 1.0, 0.0]) - 2.2
>>> reference = torch.tensor([[0.0, 0.0, 0.0], [1.0, 1.0, 1.0]])""",
    "classification_example": """
>>> import torch
>>> labels = torch.arange(60) % 2
>>> inputs = torch.randn(60, 10, generator=torch.Generator().manual_seed(0))
>>> inputs[labels == 1, 7] += 3
>>> def explain(X, y):
...     return X[y == 1].mean(0) - X[y == 0].mean(0)""",
    "regression_example": """
>>> import numpy as np
>>> from sklearn.linear_model import Ridge
>>> inputs = np.random.default_rng(0).normal(size=(100, 8))
>>> age = 40 + 10 * inputs[:, 3] + np.random.default_rng(1).normal(size=100)""",
}


def fill_doc(documented: T) -> T:
    """Replace each line ``%(key)s`` of a docstring with that entry, at the line's indentation."""
    if documented.__doc__:  # None under python -OO
        documented.__doc__ = re.sub(
            r"\n( *)%\((\w+)\)s", lambda m: indent(_ENTRIES[m[2]], m[1]), documented.__doc__
        )
    return documented
