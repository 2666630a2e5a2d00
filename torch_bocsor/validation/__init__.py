"""Cross-validation, method comparison, split-half reliability and permutation tests for maps."""

from torch_bocsor.validation._compare import Comparison, compare
from torch_bocsor.validation._confirm_model import confirm_model
from torch_bocsor.validation._cross_explain import cross_explain
from torch_bocsor.validation._p_values import PermutationResult
from torch_bocsor.validation._permutation_test import permutation_test
from torch_bocsor.validation._results.deletion import DeletionCurves
from torch_bocsor.validation._results.study import Study, load_study
from torch_bocsor.validation._split_half import SplitHalfResult, split_half

__all__ = [
    "Comparison",
    "DeletionCurves",
    "PermutationResult",
    "SplitHalfResult",
    "Study",
    "compare",
    "confirm_model",
    "cross_explain",
    "load_study",
    "permutation_test",
    "split_half",
]
