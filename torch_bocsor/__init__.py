"""BoCSoR and Haufe patterns as Captum attribution classes."""

from importlib import import_module
from typing import TYPE_CHECKING

from torch_bocsor._bocsor.explainers import BoCSoR, ExpectedBoCSoR
from torch_bocsor._bocsor.result import BoCSoRResult
from torch_bocsor._haufe.explainer import Haufe, HaufeResult
from torch_bocsor._haufe.from_weights import HaufeImportance, haufe_importance

if TYPE_CHECKING:
    from torch_bocsor._estimators import EstimatorFunction, from_estimator
    from torch_bocsor.validation import (
        compare,
        confirm_model,
        cross_explain,
        load_study,
        permutation_test,
        split_half,
    )

# These import scikit-learn, pandas and SciPy, which is slow, so they load on first use.
_LAZY_MODULES = {
    "EstimatorFunction": "._estimators",
    "from_estimator": "._estimators",
    "compare": ".validation",
    "confirm_model": ".validation",
    "cross_explain": ".validation",
    "load_study": ".validation",
    "permutation_test": ".validation",
    "split_half": ".validation",
}

__all__ = [
    "BoCSoR",
    "BoCSoRResult",
    "EstimatorFunction",
    "ExpectedBoCSoR",
    "Haufe",
    "HaufeImportance",
    "HaufeResult",
    "compare",
    "confirm_model",
    "cross_explain",
    "from_estimator",
    "haufe_importance",
    "load_study",
    "permutation_test",
    "split_half",
]


def __getattr__(name: str) -> object:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY_MODULES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
