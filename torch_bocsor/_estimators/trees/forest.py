"""Store decision trees in flat arrays, and traverse them with NumPy.

A traversal is the path of one row through one tree. Its index is `tree * n_rows + row`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.linalg import block_diag

LEAF = -1
"""The child index that marks a node as a leaf."""
_TRAVERSALS_PER_BATCH = 2**15
"""Small enough that the arrays of one tree level stay in the CPU cache."""
_LEVELS_PER_PASS = 3
"""The number of levels to descend before finished traversals are removed from the arrays."""


@dataclass(frozen=True)
class Tree:
    """One tree as a converter parses it, with one array entry per node. Node 0 is the root."""

    feature: np.ndarray
    threshold: np.ndarray
    """A value strictly above the threshold goes to the right child."""
    left: np.ndarray
    right: np.ndarray
    missing_goes_right: np.ndarray
    value: np.ndarray
    """(n_nodes, n_outputs): the contribution of each leaf to the sums."""

    def assign_output(self, output_index: int, n_outputs: int) -> "Tree":
        """Return a copy whose scalar leaves contribute to one of `n_outputs` sums."""
        value = np.zeros((len(self.value), n_outputs))
        value[:, output_index] = self.value.ravel()
        return replace(self, value=value)


@dataclass(frozen=True)
class Forest:
    """The concatenated nodes of several trees. Both children of a leaf are the leaf itself."""

    roots: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray
    children: np.ndarray
    """(n_nodes, 2): the left and the right child."""
    missing_goes_right: np.ndarray
    value: np.ndarray

    @classmethod
    def from_trees(cls, trees: Sequence[Tree]) -> "Forest":
        def concat_field(name: str, dtype: type) -> np.ndarray:
            return np.concatenate([getattr(tree, name) for tree in trees]).astype(dtype)

        node_counts = [len(tree.left) for tree in trees]
        roots = np.cumsum([0, *node_counts[:-1]])
        children = np.stack([concat_field("left", np.intp), concat_field("right", np.intp)], axis=1)
        is_leaf = children[:, 0] == LEAF
        children += np.repeat(roots, node_counts)[:, None]
        children[is_leaf] = np.flatnonzero(is_leaf)[:, None]
        return cls(
            roots,
            np.where(is_leaf, 0, concat_field("feature", np.intp)),
            np.where(is_leaf, np.inf, concat_field("threshold", float)),
            children,
            concat_field("missing_goes_right", bool) & ~is_leaf,
            np.where(is_leaf[:, None], concat_field("value", float), 0),
        )

    @classmethod
    def from_forests(cls, forests: Sequence["Forest"], widths: Sequence[int]) -> "Forest":
        """Merge forests that each read their own `widths` columns, and keep their own outputs."""
        node_offsets = np.cumsum([0, *(len(forest.feature) for forest in forests)])
        column_offsets = np.cumsum([0, *widths])
        return cls(
            np.concatenate([f.roots + node_offsets[i] for i, f in enumerate(forests)]),
            np.concatenate([f.feature + column_offsets[i] for i, f in enumerate(forests)]),
            np.concatenate([f.threshold for f in forests]),
            np.concatenate([f.children + node_offsets[i] for i, f in enumerate(forests)]),
            np.concatenate([f.missing_goes_right for f in forests]),
            block_diag(*(f.value for f in forests)),
        )

    @cached_property
    def is_split(self) -> np.ndarray:
        return self.children[:, 0] != self.children[:, 1]

    @cached_property
    def sums_are_exact(self) -> bool:
        """Whether leaf values add without rounding, as the 0s and 1s of fully grown trees do."""
        return bool((self.value * 2**16 % 1 == 0).all())

    def compute_sums(self, inputs: np.ndarray) -> np.ndarray:
        """Sum the leaf values of each row, from (n_rows, n_columns) to (n_rows, n_outputs)."""
        sums = np.empty((len(inputs), self.value.shape[1]))
        for batch in self._iter_batches(len(inputs)):
            sums[batch] = self._sum_leaf_values(self._find_leaves(inputs[batch]))
        return sums

    def evaluate_swaps(
        self, start: np.ndarray, point: np.ndarray, groups: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Evaluate only the swaps that can move a row to another leaf.

        A swap resets the columns of one group in a row of `point` to their values in `start`.

        Parameters
        ----------
        start, point
            Arrays of shape (n_rows, n_columns).
        groups
            The group index of each column, of shape (n_columns,).

        Returns
        -------
        rows, swapped_groups, sums
            The row index, the group index and the (n_outputs,) sums of each such swap.
        """
        results = []
        for batch in self._iter_batches(len(point)):
            rows, swapped_groups, sums = self._evaluate_batch(start[batch], point[batch], groups)
            results.append((rows + batch.start, swapped_groups, sums))
        rows, swapped_groups, sums = map(np.concatenate, zip(*results, strict=True))
        return rows, swapped_groups, sums

    def _evaluate_batch(
        self, start: np.ndarray, point: np.ndarray, groups: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        n_rows, n_columns = point.shape
        n_groups, n_trees = groups.max() + 1, len(self.roots)
        leaves, traversals, splits = self._find_diverging_splits(start, point)
        trees, rows = np.divmod(traversals, n_rows)
        swap_ids = rows * n_groups + groups.take(self.feature.take(splits))

        # If a group diverges several times on one path, the swapped row leaves it at the topmost.
        _, topmost = np.unique(swap_ids * n_trees + trees, return_index=True)
        traversals, splits, swap_ids = traversals[topmost], splits[topmost], swap_ids[topmost]
        rows, swapped_groups = np.divmod(swap_ids, n_groups)
        offsets = rows * n_columns

        def get_swapped_values(active: np.ndarray | slice, columns: np.ndarray) -> np.ndarray:
            flat_indices = offsets[active] + columns
            is_swapped = groups.take(columns) == swapped_groups[active]
            return np.where(is_swapped, start.take(flat_indices), point.take(flat_indices))

        new_values = self.value.take(self._traverse_to_leaves(splits, get_swapped_values), axis=0)
        deltas = new_values - self.value.take(leaves.take(traversals), axis=0)
        # np.unique sorted the entries by swap, so the trees of one swap form a segment.
        segments = np.flatnonzero(np.diff(swap_ids, prepend=-1))
        sums = self._sum_leaf_values(leaves)[rows[segments]] + np.add.reduceat(deltas, segments)
        return rows[segments], swapped_groups[segments], sums

    def _find_diverging_splits(
        self, start: np.ndarray, point: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Traverse `point`, and record each split at which `start` takes the other branch.

        Return the (n_trees, n_rows) leaves of `point`, and the traversal index and node index of
        each diverging split, in top-down order.
        """
        leaves, offsets = self._start_traversals(point)
        traversals = np.arange(len(leaves))
        nodes = leaves.copy()
        diverging_traversals, diverging_splits = [], []
        while len(traversals):
            for _ in range(_LEVELS_PER_PASS):
                flat_indices = offsets + self.feature.take(nodes)
                goes_right = self._evaluate_splits(point.take(flat_indices), nodes)
                start_goes_right = self._evaluate_splits(start.take(flat_indices), nodes)
                diverging = np.flatnonzero(goes_right != start_goes_right)
                diverging_traversals.append(traversals[diverging])
                diverging_splits.append(nodes[diverging])
                nodes = self.children.take(2 * nodes + goes_right)
            leaves[traversals] = nodes
            active = np.flatnonzero(self.is_split.take(nodes))
            traversals, nodes, offsets = traversals[active], nodes[active], offsets[active]
        leaves = leaves.reshape(len(self.roots), -1)
        return leaves, np.concatenate(diverging_traversals), np.concatenate(diverging_splits)

    def _find_leaves(self, inputs: np.ndarray) -> np.ndarray:
        """Return the leaf index of each traversal, as (n_trees, n_rows)."""
        roots, offsets = self._start_traversals(inputs)
        leaves = self._traverse_to_leaves(
            roots, lambda active, columns: inputs.take(offsets[active] + columns)
        )
        return leaves.reshape(len(self.roots), -1)

    def _traverse_to_leaves(
        self, nodes: np.ndarray, get_values: Callable[[np.ndarray | slice, np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """Descend from `nodes` to the leaves. `get_values(active, columns)` reads the inputs."""
        leaves = np.empty_like(nodes)
        indices = np.arange(len(nodes))
        active: np.ndarray | slice = slice(None)
        while len(nodes):
            for _ in range(_LEVELS_PER_PASS):
                values = get_values(active, self.feature.take(nodes))
                nodes = self.children.take(2 * nodes + self._evaluate_splits(values, nodes))
            leaves[active] = nodes
            is_active = self.is_split.take(nodes)
            if not is_active.all():
                active, nodes = indices[active][is_active], nodes[is_active]
        return leaves

    def _evaluate_splits(self, values: np.ndarray, nodes: np.ndarray) -> np.ndarray:
        """Return whether each value goes to the right child of its node."""
        goes_right = values > self.threshold.take(nodes)
        is_missing = np.isnan(values)
        if is_missing.any():
            goes_right[is_missing] = self.missing_goes_right[nodes[is_missing]]
        return goes_right

    def _start_traversals(self, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each traversal's root, and the offset of its row in the flattened `inputs`."""
        offsets = np.arange(len(inputs)) * inputs.shape[1]
        return np.repeat(self.roots, len(inputs)), np.tile(offsets, len(self.roots))

    def _sum_leaf_values(self, leaves: np.ndarray) -> np.ndarray:
        """Sum in tree order, as the libraries do, so that ties round identically."""
        values = self.value.take(leaves, axis=0)  # (n_trees, n_rows, n_outputs)
        # NumPy sums sequentially, except along a contiguous axis, where it sums pairwise.
        return values.sum(axis=0) if values[0].size > 1 else values.cumsum(axis=0)[-1]

    def _iter_batches(self, n_rows: int) -> Iterator[slice]:
        batch_size = max(1, _TRAVERSALS_PER_BATCH // len(self.roots))
        return (slice(first, first + batch_size) for first in range(0, n_rows, batch_size))
