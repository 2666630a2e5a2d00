"""A map of one value per feature, and its conversion to tables, images and files."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Generic, TypeVar

import nibabel as nib
import numpy as np
import pandas as pd

from neuro._atlas.regions import XYZ, Grouping, get_default_grouping
from neuro._docstrings import fill_doc
from neuro._io.cifti import create_dscalar
from neuro._io.formats import Representation
from neuro._io.saved_map import write_saved_map
from neuro._io.serialization import Json, serialize_atlas
from neuro._messages import check_count, warn_caller
from neuro._spaces.aggregation import (
    Part,
    compute_blocks,
    compute_cell_values,
    find_top_indices,
    format_caption,
    resolve_part,
    select_part,
)
from neuro._spaces.base import BaseSpace, Level
from neuro._spaces.locations import locate_edges
from neuro._spaces.peaks import find_peaks
from neuro._spaces.results import DEFAULT_QUANTITY

SpaceType = TypeVar("SpaceType", bound=BaseSpace, covariant=True)


class BrainMap(Generic[SpaceType]):
    """An importance map, as `space.map` and `load` return it.

    Regions and blocks have *means*, because sums only measure size. A region or block with no
    features has the value NaN.

    Attributes
    ----------
    space : EdgeSpace, RegionSpace, VoxelSpace or GrayordinateSpace
        The space of the features.
    values : ndarray of shape (n_features,)
        One read-only value per distinct edge, region, voxel or grayordinate.
    quantity : str
        The name of what the values measure, for colour bars.
    direction : str
        For a study's signed map, what a positive value means; else empty.

    Examples
    --------
    >>> import neuro
    >>> space = neuro.EdgeSpace(neuro.brainnetome().subset([1, 2, 211]), order="tril")
    >>> brain = space.map([1, -3, 2])
    >>> brain.regions()["importance"].tolist()
    [2.0, 1.5, 2.5]
    >>> float(brain.blocks(by="gyrus", part="signed").loc["SFG", "Amyg"])
    -0.5
    """

    def __init__(
        self,
        space: SpaceType,
        values: np.ndarray,
        quantity: str = DEFAULT_QUANTITY,
        direction: str = "",
    ) -> None:
        self.space = space
        self.values = values
        self.quantity = quantity
        self.direction = direction
        values.flags.writeable = False

    def __repr__(self) -> str:
        span = f"{self.values.min():.3g} to {self.values.max():.3g}"
        return f"<BrainMap: {len(self.values):,} {self.space.feature_type}, from {span}>"

    def matrix(self) -> np.ndarray:
        """Return an edge map as a connectivity matrix, with its signs.

        Returns
        -------
        ndarray of shape (n_regions, n_regions)
            It is symmetric unless the edges are directed, from row to column.
        """
        return self.space.get_edge_list("matrix").to_matrix(self.values)

    @fill_doc
    def edges(
        self, top: int | None = None, part: Part | None = None, *, details: bool = False
    ) -> pd.DataFrame:
        """List an edge map's edges by descending absolute importance.

        Parameters
        ----------
        top : int, optional
            The number of edges; by default all. Edges that tie are listed in feature order;
            ``edges().nlargest(top, "importance", keep="all")`` keeps all ties at the cutoff.
        %(part)s
        details : bool, default=False
            Whether to add each endpoint's full name and centroid.

        Returns
        -------
        DataFrame
            The columns are ``source`` and ``target`` (label ids; if undirected, the lower first),
            ``source_name``, ``target_name`` and ``importance``. The index has the two ids too.
        """
        values = select_part(self.space, "edges", part, self.values)
        selected = find_top_indices(np.abs(values), top)
        return locate_edges(self.space, selected, details).assign(importance=values[selected])

    @fill_doc
    def peaks(
        self,
        top: int | None = 10,
        part: Part | None = None,
        *,
        threshold: float | None = None,
        min_voxels: int = 1,
    ) -> pd.DataFrame:
        """List the peaks of a voxel map's strongest clusters. It is a description, not a test.

        A cluster is voxels of one sign that share faces, as in nilearn's ``get_clusters_table``,
        which finds its peak and up to three more, at least 8 mm apart (``1``, ``1a``, ...).

        Parameters
        ----------
        top : int or None, default=10
            The number of clusters, by descending absolute peak; None lists all.
        %(part)s
        threshold : float, optional
            The minimum absolute value in a cluster. The default keeps the strongest 1% of voxels.
        min_voxels : int, default=1
            The minimum size of a cluster.

        Returns
        -------
        DataFrame
            One row per peak: ``cluster``, ``x``, ``y``, ``z``, ``importance`` and the cluster's
            ``size_mm3``; and with an atlas, the region's ``id``, ``name`` and any ``full_name``.
        """
        check_count("min_voxels", min_voxels)
        values = select_part(self.space, "volume", part, self.values)
        return find_peaks(self.space, values, threshold, min_voxels, top)

    @fill_doc
    def regions(self, part: Part | None = None) -> pd.DataFrame:
        """Average over each region's features.

        Parameters
        ----------
        %(part)s

        Returns
        -------
        DataFrame
            A copy of `atlas.regions`, with the columns ``importance`` and ``n_features``.
        """
        regions = self.space.get_atlas().regions
        values = select_part(self.space, "regions", part, self.values)
        means, counts = self.space.compute_region_means(values)
        return regions.assign(importance=means, n_features=counts)

    @fill_doc
    def blocks(
        self, by: Grouping | None = None, part: Part | None = None
    ) -> pd.DataFrame | pd.Series:
        """Average over groups of regions, such as networks.

        Parameters
        ----------
        %(by)s
        %(part)s

        Returns
        -------
        DataFrame or Series
            Shape (n_groups, n_groups) for an edge map, and (n_groups,) otherwise.
        """
        return compute_blocks(self.space, self.values, by, part).to_pandas()

    @fill_doc
    def ranked_blocks(self, by: Grouping | None = None, part: Part | None = None) -> pd.DataFrame:
        """List the blocks by their deviation from the grand mean. It is a ranking, not a test.

        Small blocks have the most extreme means by chance alone, so ``score`` is (block mean −
        grand mean) · √n_features. Signed blocks rank by its absolute value, and negative parts by
        its negative.

        Parameters
        ----------
        %(by)s
        %(part)s

        Returns
        -------
        DataFrame
            One row per block: its groups, ``importance``, ``n_features`` and ``score``.
        """
        return compute_blocks(self.space, self.values, by, part).to_ranked_table()

    @fill_doc
    def to_nifti(self, part: Part | None = None) -> nib.Nifti1Image:
        """Convert the map to a volume. An edge map gives each region the mean over its edges.

        Parameters
        ----------
        %(part)s

        Returns
        -------
        nibabel.Nifti1Image
            A 3D float32 image on the grid of the atlas, or of a voxel map's mask.

        Raises
        ------
        ValueError
            If the atlas has no volume.

        Examples
        --------
        >>> import numpy as np
        >>> import neuro
        >>> space = neuro.RegionSpace(neuro.brainnetome().with_spheres())
        >>> space.map(np.full(246, 0.002)).to_nifti().get_data_dtype()
        dtype('<f4')
        """
        cells = self.space.get_cell_volume()
        return cells.grid.create_image(cells.fill_volume(self._compute_image_values(part)))

    @fill_doc
    def to_cifti(self, part: Part | None = None) -> nib.Cifti2Image:
        """Convert the map to a dscalar. An edge map gives each region the mean over its edges.

        Parameters
        ----------
        %(part)s

        Returns
        -------
        nibabel.Cifti2Image
            A float32 image of shape (1, n_grayordinates), on the grayordinates of the atlas or of
            the map's template. Unlabelled grayordinates are 0.

        Raises
        ------
        ValueError
            If the atlas has no surface labels.
        """
        return nib.Cifti2Image.from_bytes(self._create_dscalar(part).to_bytes())

    @fill_doc
    def save(
        self,
        folder: str | os.PathLike[str],
        *,
        part: Part | None = None,
        metadata: Mapping[str, object] | None = None,
        overwrite: bool = False,
    ) -> Path:
        """Write the map with its images, tables, BrainNet Viewer files and a JSON sidecar.

        :func:`load` opens it again. If the process is killed, that gives the whole old map or the
        whole new one, and a retry works.

        Parameters
        ----------
        folder : path-like
            The output directory, which is created if necessary.
        %(part)s
        metadata : dict, optional
            Anything else to record in the sidecar, such as the method and its settings.
        overwrite : bool, default=False
            Whether to replace a map that was saved there before. Other files are never changed.

        Returns
        -------
        pathlib.Path
            The output directory.

        Raises
        ------
        FileExistsError
            If the directory holds a map, and `overwrite` is False.
        """
        representations = self._collect_representations(part)
        arrays = {"values": self.values} | self.space.get_arrays()
        if self.space.atlas is not None:
            arrays |= serialize_atlas(self.space.atlas.get_state())
        settings = self._collect_settings(part)
        write_saved_map(Path(folder), arrays, representations, settings, metadata or {}, overwrite)
        return Path(folder)

    def _compute_image_values(self, part: Part | None) -> np.ndarray:
        """Return the value of each cell as float32."""
        values = compute_cell_values(self.space, self.values, part)
        peak, limits = np.abs(values).max(), np.finfo(np.float32)
        if peak and not float(limits.tiny) < peak < float(limits.max):
            raise ValueError(f"The map peaks at {peak:.3g}, outside float32's range. Rescale it.")
        return values.astype(np.float32)

    def _create_dscalar(self, part: Part | None) -> nib.Nifti2Image:
        axis, cells = self.space.get_cell_grayordinates()
        values = np.append(self._compute_image_values(part), np.float32(0))  # 0 for the index -1
        caption = format_caption(self.space, "volume", part, self.quantity)
        return create_dscalar(values[cells], caption, axis)

    def _collect_representations(self, part: Part | None) -> dict[Representation, object]:
        """Return the images and tables that the geometry of the space supports."""
        space = self.space
        result: dict[Representation, object] = {}
        if space.has_volume():
            result["volume"] = self.to_nifti(part)
        if space.get_cell_surface() is not None:
            result["dscalar"] = self._create_dscalar(part)
        if not result:
            warn_caller(
                "The atlas has no volume, so no NIfTI file is saved. Try atlas.with_spheres()."
            )
        if space.atlas is None:
            return result
        regions = self.regions(part)
        result["regions"] = regions.reset_index()
        if get_default_grouping(space.atlas.regions) != "region":
            result["blocks"] = self.ranked_blocks(part=part)
        if space.edge_list is not None:
            result["edges"] = self.edges(part="signed")
        indices = np.flatnonzero(space.atlas.has_centroids() & regions["importance"].notna())
        if len(indices):
            nodes = result["nodes"] = regions.iloc[indices].copy()
            nodes[XYZ] = space.atlas.compute_nodes(indices)
            if space.edge_list is not None:
                result["matrix"] = self.matrix()[np.ix_(indices, indices)]
        return result

    def _collect_settings(self, part: Part | None) -> Json:
        """Return the sidecar's description of the atlas, the space and the aggregation."""
        space, atlas = self.space, self.space.atlas
        levels: list[Level] = ["volume"] if atlas is None else ["volume", "regions", "blocks"]
        aggregation = {
            level: {
                "part": resolve_part(space, level, part),
                "value": format_caption(space, level, part, self.quantity),
            }
            for level in levels
        }
        summary = None
        if atlas is not None:
            aggregation["blocks"]["by"] = get_default_grouping(atlas.regions)
            summary = {"name": atlas.name, "n_regions": len(atlas), "history": atlas.history}
        settings = {"atlas": summary, "space": space.get_settings(), "aggregation": aggregation}
        return settings | {"quantity": self.quantity, "direction": self.direction}


def check_map(brain: object) -> BrainMap[BaseSpace]:
    if not isinstance(brain, BrainMap):
        raise TypeError(
            f"Expected a BrainMap; got {type(brain).__name__}. Call space.map(importance)."
        )
    return brain
