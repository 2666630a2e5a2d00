"""Sequential blocks: each block is explained by a model that was trained on the earlier ones.

In ordinary cross-validation, each fold's labels enter the other folds' models, so the folds' scores
are correlated and their sum has too large a variance. Sequential scores form a martingale.
"""

from functools import reduce
from typing import NamedTuple

import numpy as np

from torch_bocsor.validation._design import Design
from torch_bocsor.validation._inference.residuals import UnsupportedDesignError
from torch_bocsor.validation._splits import CrossValidation, Fold, check_folds, create_folds

_DEFAULT_BLOCK_COUNT = 5
_MAX_BLOCK_COUNT = 10


class Block(NamedTuple):
    train_indices: np.ndarray
    test_indices: np.ndarray
    partners: np.ndarray
    """The partner of each test row, as an index into `test_indices`."""


def create_block(train: np.ndarray, test: np.ndarray, rng: np.random.Generator) -> Block:
    """Return a block whose partners form one random cycle."""
    order = rng.permutation(len(test))
    return Block(train, test, np.roll(order, 1)[np.argsort(order)])


def create_sequential_blocks(
    design: Design, cv: CrossValidation, folds: list[Fold], rng: np.random.Generator
) -> list[Block]:
    """Return every block but the first, which is only trained on."""
    is_partition = sum(len(fold.test_indices) for fold in folds) == len(design)
    has_few_folds = isinstance(cv, int | np.integer) and cv < _DEFAULT_BLOCK_COUNT
    if has_few_folds or not is_partition:
        new_folds = create_folds(design, _DEFAULT_BLOCK_COUNT, rng)
        try:
            check_folds(design, new_folds)
            folds = new_folds
        except ValueError as error:
            if not is_partition:
                raise UnsupportedDesignError(
                    f"The folds of `cv` overlap, and the groups are too few for "
                    f"{_DEFAULT_BLOCK_COUNT} blocks instead. Pass `cv` as a number."
                ) from error
    blocks, earlier = [], np.empty(0, dtype=np.int64)
    for members in np.array_split(np.arange(len(folds)), min(len(folds), _MAX_BLOCK_COUNT)):
        test = np.concatenate([folds[index].test_indices for index in members])
        if len(earlier):
            # The user's folds may leave a gap around their test rows.
            train = reduce(np.intersect1d, [earlier, *(folds[i].train_indices for i in members)])
            blocks.append(create_block(train, test, rng))
        earlier = np.concatenate([earlier, test])
    return blocks
