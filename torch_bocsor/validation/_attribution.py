"""The one record in which this package holds a method's global map."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torch_bocsor._bocsor.result import BoCSoRResult
from torch_bocsor._data.alignment import align_axes, get_index
from torch_bocsor._data.inputs import AttributionMap, FlatInputs, InputSpec, flatten_maps, to_tuple
from torch_bocsor._data.tensors import take_rows, to_device, to_tensor
from torch_bocsor._haufe.explainer import HaufeResult
from torch_bocsor._utils.handles import LocalHandle


@dataclass(frozen=True, eq=False)
class SignedAttribution:
    """A flat global map and its test statistic, both of shape (features,).

    They keep their signs, so that noise cancels when they are averaged over folds.
    """

    signed: Tensor
    statistic: Tensor
    two_sided: bool
    """Whether a negative value is as important as a positive one, rather than unimportant."""
    spec: InputSpec
    """The shapes and feature names of the map."""
    index: pd.Index | None = None
    """The row names of a map that is a DataFrame."""
    is_bare: bool = False
    """Whether it is an array that the user's function returned, which is its own statistic."""
    min_class_fraction: float = 1.0
    """For BoCSoR on the model's own decision boundary, the smallest class's fraction of the
    correctly predicted rows."""
    mean_absolute: Tensor | None = None
    """For a Captum method, the mean absolute attribution."""
    class_maps: Tensor | None = None
    """On request, the signed map of each class against the others: (classes, features)."""
    quantity: str = "Importance"
    """The name of what `importance` measures."""
    method_name: str = ""
    """The name of the explainer's class."""
    settings: str = ""
    """A description of how the method ran."""
    details: tuple[str, ...] = ()
    """The settings that belong in a Methods section."""
    read_reference: LocalHandle[Callable[[], FlatInputs]] = field(default_factory=LocalHandle)
    """For Haufe, the function that returns the data that the association test needs."""
    group_ids: np.ndarray | None = None
    """For Haufe, the feature groups over which its map was averaged."""

    @classmethod
    def from_result(cls, result: BoCSoRResult | HaufeResult) -> Self:
        """Flatten the result of `attribute_global`."""
        statistic, spec = flatten_maps(result.statistic), _infer_spec(result.statistic)
        if isinstance(result, HaufeResult):
            signed = flatten_maps(result.importance).copysign(statistic)
            return cls(
                signed,
                statistic,
                True,
                spec,
                quantity=result.quantity,
                read_reference=result._read_reference,
            )
        fraction = 1.0
        if not result.class_balance.recentered:
            fraction = result.class_balance.min_class_fraction
        mean_scores = flatten_maps(result.counts) / max(result.n_counterfactuals, 1)
        return cls(mean_scores, statistic, False, spec, min_class_fraction=fraction)

    @classmethod
    def from_array(cls, values: np.ndarray, axes: list[pd.Index]) -> Self:
        """Flatten a bare map, whose pandas `axes` may be empty."""
        flat = to_tensor(values, "explain").reshape(-1)
        spec = InputSpec((torch.Size(values.shape),), False, (axes[-1] if axes else None,))
        return cls(flat, flat, True, spec, axes[0] if len(axes) == 2 else None, is_bare=True)

    @classmethod
    def average(cls, attributions: list[Self]) -> Self:
        """Average the maps and statistics, and keep the other fields of the first."""
        class_maps = [item.class_maps for item in attributions if item.class_maps is not None]
        return replace(
            attributions[0],
            class_maps=torch.stack(class_maps).mean(dim=0) if class_maps else None,
            signed=torch.stack([item.signed for item in attributions]).mean(dim=0),
            statistic=torch.stack([item.statistic for item in attributions]).mean(dim=0),
        )

    @property
    def importance(self) -> Tensor:
        return self.signed if self.is_bare else self._rectify(self.signed)

    @property
    def evidence(self) -> Tensor:
        """The non-negative values that a permutation test compares."""
        return self._rectify(self.statistic)

    def select_class(self, index: int) -> Self:
        """Return the map of one class, which is the pooled one if there are no `class_maps`."""
        return self if self.class_maps is None else replace(self, signed=self.class_maps[index])

    def to(self, device: torch.device | str, dtype: torch.dtype | None = None) -> Self:
        """Detach, move and cast every tensor."""
        tensors = {name: value for name, value in vars(self).items() if torch.is_tensor(value)}
        moved: dict = {name: value.detach().to(device, dtype) for name, value in tensors.items()}
        return replace(self, **moved)

    def drop_reference(self) -> Self:
        """Return a copy that does not keep the data in memory."""
        return replace(self, read_reference=LocalHandle())

    def unflatten(self, flat: Tensor | np.ndarray, device: torch.device) -> AttributionMap:
        """Copy (..., features) values into the shapes and names of this map, on `device`."""
        values = to_device(to_tensor(flat, "flat").clone(), device)
        return self.spec.to_attribution_map(values, self.index)

    def align_features(self, spec: InputSpec, index: pd.Index | None, name: str) -> Self:
        """Reorder named features to match `spec`, or raise `NameMismatchError` about `name`."""
        aligned = replace(self, spec=spec, index=index)
        has_names = any(columns is not None for columns in self.spec.columns)
        if not has_names or len(spec.shapes) != len(self.spec.shapes):
            return aligned
        # Aligning a map of each feature's own flat index gives the order to read them in.
        sources, templates = self._label_indices(), aligned._label_indices()
        parts = tuple(
            source
            if torch.is_tensor(source) or torch.is_tensor(template)
            else align_axes(source, template, name, "`inputs`")
            for source, template in zip(sources, templates, strict=True)
        )
        order = flatten_maps(parts)
        return replace(
            aligned,
            signed=take_rows(self.signed, order),
            statistic=take_rows(self.statistic, order),
            class_maps=None if self.class_maps is None else take_rows(self.class_maps.T, order).T,
        )

    def _label_indices(self) -> tuple:
        indices = torch.arange(sum(self.spec.widths), device="cpu")
        return to_tuple(self.spec.to_attribution_map(indices, self.index))

    def _rectify(self, values: Tensor) -> Tensor:
        return values.abs() if self.two_sided else values.clamp(min=0)


def _infer_spec(values: AttributionMap) -> InputSpec:
    """Return the spec of a map whose parts are tensors or Series."""
    parts = to_tuple(values)
    shapes = tuple(torch.Size(np.shape(part)) for part in parts)
    return InputSpec(shapes, isinstance(values, tuple), tuple(map(get_index, parts)))
