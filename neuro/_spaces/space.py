"""The base classes of spaces, which validate a model's inputs and convert importance to maps."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar, Self, cast

import numpy as np
import pandas as pd

from neuro._arrays import Numbers, Shape, Tensor, convert_like_row, squeeze_shape, to_array
from neuro._atlas.alignment import check_positional_labels
from neuro._atlas.atlas import Atlas
from neuro._atlas.regions import Grouping, get_group_codes
from neuro._io.serialization import Arrays, Json
from neuro._io.surfaces import MeshLike
from neuro._messages import format_list
from neuro._spaces.base import BaseSpace
from neuro._spaces.brain_map import BrainMap
from neuro._spaces.importance import (
    HasImportance,
    extract_series,
    parse_block_table,
    unwrap_importance,
)
from neuro._spaces.levels import (
    COLUMN_QUANTITIES,
    compute_groups,
    create_cluster_level,
    create_group_level,
    find_groups,
    select_column,
)
from neuro._spaces.results import select_result

if TYPE_CHECKING:  # scipy.sparse is slow to import
    from scipy.sparse import csr_array

_MAX_CHECKED_SCANS = 64


class Space(BaseSpace):
    """The relation between a model's features and locations in the brain.

    A new space is a subclass with its own ``feature_type``, which registers it for :func:`load`.
    The private methods below define how it reads a row of features, and those of
    :class:`BaseSpace` define its geometry, from which its files, figures and report follow.
    """

    registry: ClassVar[dict[str, type["Space"]]] = {}  # by feature_type
    _labels_hint = "Number them from 0, in the order of the features."

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "feature_type" in vars(cls):
            Space.registry.setdefault(cls.feature_type, cls)

    @classmethod
    @abstractmethod
    def from_saved(cls, atlas: Atlas | None, settings: Json, arrays: Arrays) -> Self:
        """Rebuild a space from its atlas and the results of ``get_settings`` and ``get_arrays``."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.describe_features()}>"

    def map(
        self, importance: Numbers | HasImportance | Mapping[str, float], method: str | None = None
    ) -> BrainMap[Self]:
        """Create a brain map from one value per feature.

        Parameters
        ----------
        importance : result, Tensor, ndarray, Series, DataFrame or dict
            One map, in the shape of one row of the model's inputs; axes of length 1 are dropped. A
            result contributes its ``importance``. Data with region names or label ids is joined by
            them, in any order. A table of blocks, or of `test.levels`, or one column of the latter,
            gives each feature its group's value, and 0 if it is in none.
        method : str, optional
            For a `Study` or a `Comparison`, the name of the method. A study contributes its
            ``signed_importance``, or beyond two classes its ``importance``.

        Returns
        -------
        BrainMap
            The map in this space; but the regions of an edge space give a map of regions.

        Raises
        ------
        ValueError
            If the shape or the names do not match the space, or a value is NaN or infinite.
        """
        result = select_result(importance, method)
        data, quantity = unwrap_importance(result.importance), result.quantity
        if (groups := find_groups(self, data)) is not None:
            column = select_column(cast(pd.Series | pd.DataFrame, data), "importance")
            if groups.by == "region" and (space := self._get_region_space()) is not self:
                return cast(BrainMap[Self], space.map(importance))
            quantity = COLUMN_QUANTITIES.get(str(column.name), quantity)
            result = result._replace(direction="rises with the label" * (column.name == "effect"))
            values = groups.expand_values(to_array(column, "importance"), self.count_features())
        elif (block_values := self._expand_block_table(data)) is not None:
            values = block_values
        else:
            array = to_array(self._align_importance(data), "importance")
            if not self._accepts_shape(array.shape):
                raise ValueError(self._format_shape_error(array.shape))
            values = self._extract_values(array.astype(float))
        if not np.isfinite(values).all():
            raise ValueError(
                f"importance is NaN or infinite for {self._format_features(~np.isfinite(values))}. "
                "Look for the cause in the model's inputs, with space.check(inputs)."
            )
        return BrainMap(self, values, quantity, result.direction)

    def get_levels(
        self, *names: Grouping, inputs: Numbers | None = None, mesh: MeshLike | None = None
    ) -> dict[str, "pd.Series | pd.DataFrame | csr_array"]:
        """Define groups of features to test, for the `levels` of `cross_explain`.

        Parameters
        ----------
        *names : str or list of str
            ``"region"``, in which an edge belongs to both of its regions; a column of
            `atlas.regions`, or a list of columns, which for edges gives the blocks between two
            groups; or ``"cluster"``. A cluster joins edges that share a region, voxels that share a
            face, or vertices that share a triangle. It stays within one CIFTI structure, and in an
            MNI volume on one side of the midline.
        inputs : Tensor, ndarray or DataFrame, optional
            The model's inputs. They are required if they are whole volumes, or if their columns are
            labelled other than by region names, or pairs of them.
        mesh : str, path-like or pair of path-like, optional
            The cortical mesh for clusters of grayordinates, as in `plot_surface`.

        Returns
        -------
        dict
            By level, with one row per entry of a flattened input row: a categorical Series of
            groups, a sparse DataFrame of memberships, or for clusters a sparse graph. Groups with
            no features are omitted. A list of columns has a key such as "lobe and hemisphere".

        Raises
        ------
        ValueError
            If the space has no such level.

        Examples
        --------
        >>> import neuro
        >>> space = neuro.EdgeSpace(neuro.brainnetome().subset([1, 2, 211]), order="tril")
        >>> space.get_levels("gyrus")["gyrus"].tolist()
        ['SFG - SFG', 'SFG - Amyg', 'SFG - Amyg']
        """
        if not names:
            raise ValueError("names is empty. Pass levels such as 'region' or 'cluster'.")
        layout = self.get_layout(self.shape if inputs is None else self._get_row_shape(inputs))
        index = self._get_feature_names()
        if isinstance(inputs, pd.DataFrame):
            index = self.reorder(inputs).columns
            if "cluster" in names:
                self.check_column_order(inputs.columns)
        elif inputs is not None:
            index = None
        levels: dict[str, pd.Series | pd.DataFrame | csr_array] = {}
        for name in names:
            if name == "cluster":
                links = self._get_cluster_links(mesh)
                graph = create_cluster_level(links, self.edge_list is not None, layout)
                graph.feature_names = index  # a sparse array has no index of its own
                levels["cluster"] = graph
            else:
                groups = compute_groups(self, name)
                levels[str(groups.names.name)] = create_group_level(groups, layout, index)
        return levels

    def check(self, inputs: Numbers) -> None:
        """Check that a model's inputs would give a correct map in this space.

        Parameters
        ----------
        inputs : Tensor, ndarray or DataFrame
            The model's inputs, of shape (n_scans, ...).

        Raises
        ------
        ValueError
            If the shape is wrong, named columns are out of order, matrices are asymmetric where
            edges are undirected, or values are not finite. It names those scans and regions.
        """
        ordered = self.reorder(inputs) if isinstance(inputs, pd.DataFrame) else inputs
        array = to_array(ordered, "inputs")
        self._check_batch_shape(array.shape)
        self._check_finite_rows(array)
        self._check_row_values(array, range(len(array)))
        if isinstance(inputs, pd.DataFrame):
            self.check_column_order(inputs.columns)

    def check_column_order(self, columns: pd.Index) -> None:
        """Reject named columns that are out of order, where features are addressed by position."""
        expected = columns[self._get_feature_order(columns, "inputs")]
        if not columns.equals(expected):
            first = int(np.argmax(columns != expected))
            raise ValueError(
                f"The columns of inputs are not in this space's order: column {first} is "
                f"{columns[first]!r}; expected {expected[first]!r}. In an array, a tensor or a "
                "cluster, their values would be assigned to the wrong regions. Use inputs = "
                "space.reorder(inputs)."
            )

    def reorder(self, inputs: pd.DataFrame) -> pd.DataFrame:
        """Put named columns in this space's order of features.

        Parameters
        ----------
        inputs : DataFrame of shape (n_scans, n_features)
            The model's inputs, with columns named by region or label id, or by pairs of them.

        Returns
        -------
        DataFrame of shape (n_scans, n_features)
            The same columns, reordered.

        Examples
        --------
        >>> import pandas as pd
        >>> import neuro
        >>> space = neuro.RegionSpace(neuro.brainnetome().subset([1, 2]))
        >>> list(space.reorder(pd.DataFrame({"A8m_R": [0.2], "A8m_L": [0.1]})))
        ['A8m_L', 'A8m_R']
        """
        if not isinstance(inputs, pd.DataFrame):
            raise TypeError(f"inputs must be a DataFrame; got {type(inputs).__name__}.")
        return inputs.iloc[:, self._get_feature_order(inputs.columns, "inputs")]

    def feature_mask(
        self, inputs: Numbers, by: Grouping | None = None
    ) -> Tensor | np.ndarray | pd.Series:
        """Number the features, so that a Captum method perturbs those with one number together.

        A group's score depends on its size, so for a map of gyri or networks it is better to score
        single features and average them with `BrainMap.blocks`.

        Parameters
        ----------
        inputs : Tensor, ndarray or DataFrame
            The model's inputs, of shape (n_scans, ...).
        by : str or list of str, optional
            A column of `atlas.regions` whose blocks become the groups, or ``"region"`` (not for
            edges). By default only the two entries of an edge share a group. Features that lie in
            no block form a group of their own.

        Returns
        -------
        Tensor, ndarray or Series
            Integers from 0, in the shape and array type, and on the device, of one row.
        """
        shape = self._get_row_shape(inputs)
        _, groups = np.unique(self._get_feature_groups(shape, by), return_inverse=True)
        has_shared_groups = groups.max() + 1 < groups.size
        if isinstance(inputs, pd.DataFrame) and (by is not None or has_shared_groups):
            columns = self._get_feature_order(inputs.columns, "inputs")
            groups = groups.ravel()[np.argsort(columns)]
            self._check_sampled_rows(inputs.iloc[:, columns])
        elif has_shared_groups:
            self._check_sampled_rows(inputs)
        return convert_like_row(inputs, groups.reshape(shape).astype(np.int64))

    def _get_row_shape(self, inputs: Numbers) -> Shape:
        # A tensor's shape is read without copying the tensor from its device.
        shape = tuple(getattr(inputs, "shape", None) or to_array(inputs, "inputs").shape)
        self._check_batch_shape(shape)
        return shape[1:]

    def _check_sampled_rows(self, inputs: Numbers) -> None:
        """Check evenly spaced scans, since copying a whole tensor from its device may be slow."""
        if getattr(inputs, "is_meta", False):  # a meta tensor has no values
            return
        rows = cast(np.ndarray, inputs)  # tensors and DataFrames are sliced by rows like arrays
        step = len(rows) // _MAX_CHECKED_SCANS + 1
        self._check_row_values(to_array(rows[::step], "inputs"), range(0, len(rows), step))

    def _check_batch_shape(self, shape: Shape) -> None:
        if len(shape) < 2 or not self._accepts_shape(shape[1:]):
            is_one_row = self._accepts_shape(shape)
            hint = "Add a first axis." if is_one_row else self._get_shape_hint(shape[1:])
            raise ValueError(
                f"inputs must have one row per scan, each of {self.describe_features()}; got "
                f"shape {shape}. {hint}"
            )

    def _check_finite_rows(self, rows: np.ndarray) -> None:
        errors = []
        for scan, row in enumerate(rows):
            if np.isfinite(row).all():
                continue
            invalid = ~np.isfinite(self._extract_values(row))  # ignores entries that are unused
            if invalid.any():
                errors.append(f"scan {scan}: {self._format_features(invalid)}")
        raise_for_invalid_scans(errors, "inputs has NaN or infinite values")

    def _format_shape_error(self, shape: Shape) -> str:
        axes = squeeze_shape(shape)
        message = (
            f"importance has shape {shape}, but one map in this space is "
            f"{self.describe_features()}."
        )
        if len(axes) > 1 and (self._accepts_shape(axes[1:]) or self._accepts_shape(axes[1:-1])):
            return (
                f"{message} It looks like a stack of {axes[0]} maps, one per row or class. Reduce "
                "it first: take the mean over rows, with abs(importance).mean(0) for magnitudes or "
                "importance.mean(0) for one class's signed map, or select one with importance[i] "
                "(importance.iloc[i] for a DataFrame)."
            )
        if len(axes) > 1 and self._accepts_shape(axes[:-1]):
            return f"{message} If its last axis is the class, select one with importance[..., i]."
        return f"{message} {self._get_shape_hint(axes)}".rstrip()

    def _expand_block_table(self, importance: object) -> np.ndarray | None:
        """Give each feature its block's value, if ``importance`` is a complete table of blocks."""
        if self.atlas is None or not isinstance(importance, pd.Series | pd.DataFrame):
            return None
        edges = self.edge_list
        blocks = parse_block_table(importance, self.atlas.regions, 2 if edges else 1, self.directed)
        if blocks is None:
            return None
        means, codes = blocks
        if edges:
            values = means[codes[edges.source], codes[edges.target]]
        else:
            regions = self.get_feature_regions()
            values = np.where(regions >= 0, means[codes[regions]], 0.0)
        return values if np.isfinite(values).all() else None

    # The hooks of subclasses follow.

    def _align_importance(self, importance: object) -> object:
        """Put a Series or DataFrame in feature order."""
        if isinstance(importance, pd.DataFrame):
            importance = extract_series(importance, None)
        if isinstance(importance, pd.Series):
            return importance.iloc[self._get_feature_order(importance.index, "importance")]
        return importance

    def _get_feature_order(self, labels: pd.Index, argument: str) -> np.ndarray:
        """Return the index in ``labels`` of each feature."""
        if self._accepts_shape((len(labels),)):
            check_positional_labels(labels, argument, self._labels_hint)
        return np.arange(len(labels))

    def _get_feature_names(self) -> pd.Index | None:
        """Return the label of each entry of a flattened row, if this space joins data by name."""
        return None

    def _get_region_space(self) -> "Space":
        """Return the space that can represent one value per region."""
        return self

    def _get_cluster_links(self, mesh: MeshLike | None) -> np.ndarray:
        """Return (2, link_count) indices: of neighbouring features, or of edges and endpoints."""
        raise ValueError(
            f"A space of {self.feature_type} has no level 'cluster', as its features have no "
            "neighbours. Use a grouping of the atlas, such as 'network' or 'lobe'."
        )

    def _accepts_shape(self, shape: Shape) -> bool:
        return squeeze_shape(shape) == squeeze_shape(self.shape)

    def _extract_values(self, row: np.ndarray) -> np.ndarray:
        """Return one value per distinct feature of a row of an accepted shape."""
        return row.ravel()

    def _check_row_values(self, rows: np.ndarray, scans: range) -> None:
        """Reject rows of an accepted shape whose values belong in another space."""

    @abstractmethod
    def _get_feature_groups(self, shape: Shape, by: Grouping | None) -> np.ndarray:
        """Return a group index for each entry of a row of ``shape``."""

    @abstractmethod
    def _get_shape_hint(self, shape: Shape) -> str:
        """Suggest a remedy for a row of a shape that is not accepted."""

    @abstractmethod
    def _format_features(self, mask: np.ndarray) -> str:
        """Describe the distinct features in a boolean mask, for messages."""


class DenseSpace(Space):
    """A space of features finer than regions, each of which lies in one region or in none."""

    native_levels = ("volume",)
    is_dense = True

    _region_indices: np.ndarray  # of each feature, or -1

    def get_cell_regions(self) -> np.ndarray:
        return self._region_indices

    def _get_feature_groups(self, shape: Shape, by: Grouping | None) -> np.ndarray:
        if by is None:
            return np.arange(len(self._region_indices))
        codes, names = get_group_codes(self.get_atlas().regions, by)
        return np.where(self._region_indices >= 0, codes[self._region_indices], len(names))

    def _format_features(self, mask: np.ndarray) -> str:
        features = np.flatnonzero(mask)
        count = f"{len(features):,} {self.feature_type.removesuffix('s')}(s)"
        text = f"{count}, starting with features {format_list(features[:5])}"
        regions = np.setdiff1d(self._region_indices[mask], -1)
        if self.atlas is None or not regions.size:
            return text
        return f"{text}, in {self.atlas.format_regions(regions)}"


def check_space(space: object) -> None:
    if not isinstance(space, Space):
        raise TypeError(f"space must be a space, such as an EdgeSpace; got {type(space).__name__}.")


def raise_for_invalid_scans(errors: list[str], summary: str) -> None:
    """Raise a ValueError that lists ``errors``, one per scan, if there are any."""
    if errors:
        lines = format_list(errors, 25, "\n  ")
        raise ValueError(
            f"{summary} in {len(errors)} scan(s), counted from 0:\n  {lines}\n"
            "Drop these scans, or drop the regions with atlas.subset. Imputing the values can "
            "leak the class, where one site or group has most of them."
        )
