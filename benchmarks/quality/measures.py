"""Score each method's map against planted effects, or between halves of real data."""

import warnings
from collections.abc import Callable

import numpy as np
import pandas as pd
import torch
from catboost import Pool
from scipy.stats import ttest_ind
from sklearn.metrics import average_precision_score, balanced_accuracy_score

from benchmarks.common.planted import CASES, N_HELD_OUT, Scans
from benchmarks.common.real import Dataset
from torch_bocsor import EstimatorFunction, ExpectedBoCSoR, compare
from torch_bocsor.validation import Comparison
from torch_bocsor.validation._design import Design, LabelPermuter
from torch_bocsor.validation._splits import create_halves

TrainFunc = Callable[[np.ndarray, np.ndarray], Callable]
MapFunc = Callable[[Callable, np.ndarray, np.ndarray], dict[str, np.ndarray]]


def compute_network_maps(model: Callable, X: np.ndarray, y: np.ndarray) -> dict[str, np.ndarray]:
    maps, result = _compare_methods(model, X, y, IG="integrated_gradients")
    maps["ExpectedBoCSoR's statistic"] = result.statistic["ExpectedBoCSoR"].clamp(min=0).numpy()
    maps["IG, class-signed"] = maps.pop("IG")
    maps["IG, mean absolute"] = result.mean_absolute["IG"].numpy()
    return maps | _compute_t_map(X, y)


def compute_tree_maps(
    model: EstimatorFunction, X: np.ndarray, y: np.ndarray
) -> dict[str, np.ndarray]:
    maps, _ = _compare_methods(model, X, y)
    shap_values = model.estimator.get_feature_importance(Pool(X), type="ShapValues")[:, :-1]
    maps["TreeSHAP, class-signed"] = abs((2 * y - 1) @ shap_values)
    maps["TreeSHAP, mean absolute"] = abs(shap_values).mean(axis=0)
    return maps | _compute_t_map(X, y)


def _compare_methods(
    model: Callable, X: np.ndarray, y: np.ndarray, **extra_methods: str
) -> tuple[dict[str, np.ndarray], Comparison]:
    methods = {
        "ExpectedBoCSoR": "expected_bocsor",
        "ExpectedBoCSoR, net=False": ExpectedBoCSoR(model, X, y, net=False),
        "BoCSoR": "bocsor",
        "Haufe": "haufe",
    }
    with warnings.catch_warnings():  # an empty or sparse map is scored like any other
        warnings.filterwarnings("ignore", "No single swap crosses|The map relies|The pairs of")
        result = compare(model, X, y, methods | extra_methods)
    return {name: values.numpy() for name, values in result.importance.items()}, result


def _compute_t_map(X: np.ndarray, y: np.ndarray) -> dict[str, np.ndarray]:
    return {"t-test": abs(ttest_ind(X[y == 1], X[y == 0]).statistic)}


def measure_precision(
    compute_maps: MapFunc,
    train: TrainFunc,
    case: str,
    n_scans: int,
    n_regions: int,
    minority: int,
    seed: int,
) -> pd.DataFrame:
    """Return each map's average precision for the edges that differ, and for the useful ones."""
    scans = Scans.simulate(n_scans + N_HELD_OUT, n_regions, seed, minority)
    CASES[case](scans)
    X, y = scans.X[:n_scans], scans.y[:n_scans]
    torch.manual_seed(seed)
    model = train(X, y)
    predicted = model(torch.as_tensor(scans.X[n_scans:])).argmax(dim=1).numpy()
    rows = [
        {
            "method": name,
            "signal": average_precision_score(scans.signal, values),
            "useful": average_precision_score(scans.useful, values),
        }
        for name, values in compute_maps(model, X, y).items()
    ]
    accuracy = balanced_accuracy_score(scans.y[n_scans:], predicted)
    return pd.DataFrame(rows).assign(scans=n_scans, minority=minority, accuracy=accuracy)


def measure_reliability(
    compute_maps: MapFunc, train: TrainFunc, data: Dataset, shuffled: bool, seed: int
) -> pd.DataFrame:
    """Correlate the halves of one split, as `split_half` does, with one model for all methods."""
    rng = np.random.default_rng(seed)
    design = Design.from_arguments(data.y, data.groups, len(data.y))
    y = design.label_values[LabelPermuter(design).permute_labels(rng)] if shuffled else data.y
    torch.manual_seed(seed)
    first, second = (
        pd.DataFrame(compute_maps(train(data.X[rows], y[rows]), data.X[rows], y[rows]))
        for rows in create_halves(Design.from_arguments(y, data.groups, len(y)), rng)
    )
    with np.errstate(invalid="ignore"):
        r = first.corrwith(second).fillna(0)  # an empty map counts as r = 0
    return r.rename_axis("method").reset_index(name="r").assign(shuffled=shuffled, seed=seed)
