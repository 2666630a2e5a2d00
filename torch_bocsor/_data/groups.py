"""Captum's `feature_mask`: which features are swapped together."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from torch_bocsor._data.alignment import (
    align_to_index,
    get_columns,
    get_index,
    get_indexer,
    is_default_index,
)
from torch_bocsor._data.inputs import FlatInputs, InputData, to_tuple
from torch_bocsor._data.tensors import Array, index_add_deterministic, to_tensor


@dataclass(frozen=True)
class FeatureGroups:
    """The groups that can affect the model, numbered from 0 and stored in CSR form."""

    group_ids: Tensor
    """Each feature's group, or `len(self)` if the model ignores that group: (n_features,)."""
    feature_indices: Tensor
    """The features that the model uses, sorted by group."""
    offsets: Tensor
    """The start of each group in `feature_indices`: (n_groups,)."""
    host_offsets: np.ndarray
    """`offsets` on the host, followed by the end of the last group: (n_groups + 1,)."""
    max_size: int
    is_identity: bool
    """Whether group i is exactly feature i."""

    @classmethod
    def from_ids(cls, ids: np.ndarray, used: np.ndarray | None, device: torch.device) -> Self:
        """Group features by `ids`, omitting those where the mask `used` is false."""
        indices = np.argsort(ids, kind="stable")
        if used is not None:
            indices = indices[used[indices]]
        kept_ids, offsets, sizes = np.unique(ids[indices], return_index=True, return_counts=True)
        new_ids = np.full(len(ids), len(kept_ids))
        new_ids[kept_ids] = np.arange(len(kept_ids))
        group_ids = new_ids[ids]
        is_identity = len(kept_ids) == len(ids) and np.array_equal(group_ids, np.arange(len(ids)))
        return cls(
            group_ids=torch.as_tensor(group_ids, device=device),
            feature_indices=torch.as_tensor(indices, device=device),
            offsets=torch.as_tensor(offsets, device=device),
            host_offsets=np.append(offsets, len(indices)),
            max_size=int(sizes.max(initial=0)),
            is_identity=is_identity,
        )

    def __len__(self) -> int:
        return len(self.offsets)

    @cached_property
    def _ends(self) -> Tensor:
        return torch.cat([self.offsets[1:], self.offsets.new_full((1,), len(self.feature_indices))])

    @cached_property
    def padded_indices(self) -> Tensor:
        """The features of each group, padded by repeating its last one: (n_groups, max_size)."""
        positions = self.offsets[:, None] + torch.arange(self.max_size, device=self.offsets.device)
        return self.feature_indices[torch.minimum(positions, self._ends[:, None] - 1)]

    def gather_members(self, groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Concatenate the features of the groups whose ids are `groups`.

        Returns
        -------
        owners
            For each of those features, the index of its group in `groups`.
        features
            The feature indices.
        offsets
            The start of each group in `features`, as `embedding_bag` takes it.
        """
        sizes = (self._ends - self.offsets)[groups]
        offsets = sizes.cumsum(dim=0) - sizes
        owners = torch.repeat_interleave(sizes)
        within_group = torch.arange(len(owners), device=owners.device) - offsets[owners]
        return owners, self.feature_indices[self.offsets[groups][owners] + within_group], offsets

    def sum_by_group(self, values: Tensor) -> Tensor:
        """Sum the features of each group: (n_rows, n_features) -> (n_rows, n_groups)."""
        if self.is_identity:
            return values
        totals = values.new_zeros(len(values), len(self) + 1)  # one extra for ignored groups
        return index_add_deterministic(totals, 1, self.group_ids, values)[:, :-1]

    def average_by_group(self, values: Tensor) -> Tensor:
        """Average the features of each group: (n_rows, n_features) -> (n_rows, n_groups)."""
        sizes = torch.as_tensor(np.diff(self.host_offsets), device=values.device)
        return self.sum_by_group(values) / sizes

    def broadcast_to_features(self, scores: Tensor) -> Tensor:
        """Give each feature its group's score: (n_rows, n_groups) -> (n_rows, n_features)."""
        if self.is_identity:
            return scores
        return torch.nn.functional.pad(scores, (0, 1)).index_select(1, self.group_ids)


def parse_feature_mask(feature_mask: "InputData | None", data: FlatInputs) -> np.ndarray:
    """Return group ids numbered from 0, of shape (1 or n_rows, n_features).

    As in Captum, the masks of a tuple share their ids, so a group can span several inputs.
    """
    if feature_mask is None:
        return np.arange(data.n_features)[None]
    masks, shapes = to_tuple(feature_mask), data.spec.shapes
    if len(masks) != len(shapes):
        raise ValueError(
            f"`feature_mask` has {len(masks)} element(s), but the model takes "
            f"{len(shapes)} input(s). Pass one mask per input."
        )
    masks = tuple(
        align_to_index(mask, data.row_names, "feature_mask")
        if get_columns(mask) is not None and np.shape(mask)[0] > 1  # one mask per row
        else mask
        for mask in masks
    )
    parts = [_flatten_mask(*pair, len(data)) for pair in zip(masks, shapes, strict=True)]
    n_masks = max(map(len, parts))
    ids = np.hstack([np.broadcast_to(part, (n_masks, part.shape[1])) for part in parts])
    ids = ids[:, _get_mask_indexer(masks, data)]
    if (ids == ids[0]).all():
        ids = ids[:1]
    return np.stack([np.unique(row, return_inverse=True)[1] for row in ids])


def _get_mask_indexer(masks: "tuple[Array, ...]", data: FlatInputs) -> np.ndarray:
    """Return each feature's index in the masks: by name, or else as in the user's data."""
    indices = np.arange(data.n_features) if data.original_indices is None else data.original_indices
    parts = np.split(indices, np.cumsum(data.spec.widths)[:-1])
    for i, (mask, columns) in enumerate(zip(masks, data.spec.columns, strict=True)):
        names = get_index(mask) if get_columns(mask) is None else get_columns(mask)
        if columns is None or names is None:
            continue
        if is_default_index(names) and not names.isin(columns).all():
            continue
        indexer = get_indexer(names, columns, "feature_mask", "the data")
        parts[i] = parts[i].min() + (np.arange(len(names)) if indexer is None else indexer)
    return np.concatenate(parts)


def _flatten_mask(mask: Array, shape: torch.Size, n_rows: int) -> np.ndarray:
    """Broadcast the mask of an input with rows of `shape` to (1 or n_rows, shape.numel())."""
    ids = to_tensor(mask, "feature_mask").cpu()
    if ids.is_floating_point() and (invalid := ~ids.isfinite() | (ids != ids.round())).any():
        raise ValueError(
            "`feature_mask` must hold integer group ids, not weights or NaN, but holds "
            f"{ids[invalid][0]:g}."
        )
    n_masks = n_rows if ids.ndim > len(shape) and len(ids) > 1 else 1
    try:
        return np.broadcast_to(ids.long().numpy(), (n_masks, *shape)).reshape(n_masks, -1)
    except ValueError:
        raise ValueError(
            f"`feature_mask` has shape {tuple(ids.shape)}, which does not broadcast to the data's "
            f"{(n_rows, *shape)}. Pass one mask of shape {(1, *shape)}, or one per row."
        ) from None
