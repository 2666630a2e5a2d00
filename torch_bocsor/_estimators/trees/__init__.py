"""Represent the decision trees of every library in one format."""

from torch_bocsor._estimators.trees.forest import LEAF, Forest, Tree
from torch_bocsor._estimators.trees.model import TreeModel, extract_tree_model, round_to_float32

__all__ = ["LEAF", "Forest", "Tree", "TreeModel", "extract_tree_model", "round_to_float32"]
