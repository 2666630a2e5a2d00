"""Wrap fitted scikit-learn style estimators as PyTorch forward functions."""

from torch_bocsor._estimators.function import EstimatorFunction, from_estimator

__all__ = ["EstimatorFunction", "from_estimator"]
