"""Encode the `confounds` argument, and regress it out of the inputs."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import torch

from torch_bocsor._data.alignment import align_to_index
from torch_bocsor._data.inputs import to_tuple
from torch_bocsor._data.labels import parse_row_values, to_label_array
from torch_bocsor._data.tensors import promote_to_float32, take_rows, to_float, to_tensor
from torch_bocsor.validation._design import Design


@dataclass(frozen=True)
class Confounds:
    """The regressors of each confound: one standardised column, or one indicator per category."""

    regressors: dict[Hashable, np.ndarray]
    """Each has shape (rows, terms)."""
    n_rows: int

    @classmethod
    def from_argument(cls, confounds: object, n_rows: int, row_names: pd.Index | None) -> Self:
        """Validate and encode the user's `confounds`, which may be None."""
        if confounds is None:
            return cls({}, n_rows)
        table = _to_table(align_to_index(confounds, row_names, "confounds"))
        if table.empty or not table.columns.is_unique:
            raise ValueError(
                f"`confounds` has shape {table.shape} and the columns {table.columns.tolist()}. "
                "Pass one row per sample and one distinct column per confound."
            )
        return cls({name: _encode_column(table[name], n_rows) for name in table}, n_rows)

    def __bool__(self) -> bool:
        return bool(self.regressors)

    def add_strata(self, design: Design) -> Self:
        """Return a copy that has the strata of `design` as one more categorical confound."""
        if not design.is_stratified:
            return self
        indicators = np.eye(len(design.stratum_names))[design.stratum_codes]
        return type(self)(self.regressors | {"`strata`": indicators}, self.n_rows)

    def to_matrix(self) -> np.ndarray:
        """Return all regressors, without an intercept: (rows, terms)."""
        return np.hstack([np.empty((self.n_rows, 0)), *self.regressors.values()])


class ConfoundRemover:
    """Subtracts from each feature its linear prediction from the confounds.

    The coefficients come from the training rows alone, and every feature keeps its training mean.
    """

    def __init__(self, confounds: Confounds, train_inputs: Any, train_indices: np.ndarray) -> None:
        matrix = confounds.to_matrix()
        self._matrix = matrix - matrix[train_indices].mean(axis=0)
        # The minimum-norm solution predicts a category that is absent from the training rows as
        # the mean of the other categories.
        solver = torch.from_numpy(np.linalg.pinv(self._matrix[train_indices], rcond=1e-10))
        self._coefficients = []  # per input: (terms, features)
        for part in to_tuple(train_inputs):
            flat = _flatten_part(part)
            # Without the first row, a constant feature gets coefficients of exactly 0. Rounding
            # would otherwise turn it into a faint copy of the confounds, which a scaler amplifies.
            self._coefficients.append(solver.to(flat) @ (flat - flat[0]))

    def transform(self, inputs: Any, indices: np.ndarray) -> Any:
        """Return the residuals of `inputs`, the rows at `indices`, in the same container types."""
        parts = []
        for part, coefficients in zip(to_tuple(inputs), self._coefficients, strict=True):
            regressors = take_rows(torch.from_numpy(self._matrix), indices).to(coefficients)
            residuals = torch.addmm(_flatten_part(part), regressors, coefficients, alpha=-1)
            parts.append(_restore_container(residuals.reshape(np.shape(part)), part))
        return tuple(parts) if isinstance(inputs, tuple) else parts[0]


def _to_table(confounds: Any) -> pd.DataFrame:
    if isinstance(confounds, dict):
        raise TypeError("`confounds` is a dict. Pass `pandas.DataFrame(confounds)`.")
    if not isinstance(confounds, pd.DataFrame | pd.Series | pd.Categorical):
        confounds = to_label_array(confounds)
        if confounds.ndim not in (1, 2):
            raise ValueError(
                f"`confounds` has shape {confounds.shape}. Pass one row per sample and one column "
                "per confound."
            )
    return pd.DataFrame(confounds).infer_objects()


def _encode_column(column: pd.Series, n_rows: int) -> np.ndarray:
    name = f"confounds[{column.name!r}]"
    if pd.api.types.is_numeric_dtype(column):
        values = parse_row_values(column.to_numpy(float, na_value=np.nan), name, n_rows)
        return ((values - values.mean()) / (values.std() if np.ptp(values) else np.inf))[:, None]
    codes, categories = pd.factorize(parse_row_values(column.to_numpy(object), name, n_rows))
    is_number = pd.to_numeric(pd.Series(categories), errors="coerce").notna()
    is_mistyped = column.dtype != "category" and is_number.mean() > 0.5 and len(categories) > 20
    if is_mistyped or 2 * len(categories) > n_rows:
        example = categories[is_number.argmin()]
        raise ValueError(
            f"`{name}` has dtype {column.dtype}, so its {len(categories):,} distinct values, such "
            f"as {example!r}, would be categories. Drop a column of ids, and convert numbers with "
            '`pandas.to_numeric`, or true categories with `.astype("category")`.'
        )
    return np.eye(len(categories))[codes]


def _flatten_part(part: Any) -> torch.Tensor:
    flat = to_float(to_tensor(part, "inputs"))
    return flat.reshape(len(flat), -1).to(promote_to_float32(flat.dtype))


def _restore_container(values: torch.Tensor, template: Any) -> Any:
    if torch.is_tensor(template):
        return values.to(template.dtype) if template.is_floating_point() else values.float()
    if isinstance(template, pd.DataFrame):
        return pd.DataFrame(values.numpy(), template.index, template.columns, copy=False)
    return values.numpy()
