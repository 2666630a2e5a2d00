"""The atlas: a table of regions, with their label volume and surface labels."""

import copy
import re
from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from typing import cast

import nibabel as nib
import numpy as np
import pandas as pd

from neuro._atlas.regions import XYZ, add_schaefer_networks, check_schaefer_order, normalize_regions
from neuro._atlas.signals import (
    Confounds,
    average_grayordinates,
    average_voxels,
    check_cleaning_options,
    clean_signals,
)
from neuro._atlas.surface_names import match_surface_labels, merge_surface_names
from neuro._atlas.templates import check_template, parse_template_name
from neuro._geometry.grid import MNI, Grid, resample_volume
from neuro._geometry.hemispheres import check_hemispheres, merge_surface_hemispheres
from neuro._geometry.label_volume import SparseLabelVolume, create_spheres
from neuro._geometry.mni import infer_template, is_mni_volume, is_template_grid
from neuro._geometry.surface import SurfaceLabels
from neuro._io.cifti import CiftiLike, is_cifti, open_cifti, read_dscalar
from neuro._io.derivatives import find_retained_volumes
from neuro._io.images import (
    ImageLike,
    get_file_name,
    open_image,
    read_chunks,
    read_label_volume,
    read_mask,
)
from neuro._io.label_table import TableLike, read_label_table
from neuro._io.serialization import AtlasState
from neuro._io.surfaces import SurfaceLike, is_surface, read_surface_labels
from neuro._messages import format_list, warn_caller

_SURFACE_FILE_AFFIXES = re.compile(r"^lh\.|\.(dlabel\.nii|(L\.)?label\.gii|annot)$")


class UnlistedLabelsError(ValueError):
    """A volume has labels that its table lacks."""


class Atlas:
    """A parcellation: a table of regions, with or without a label volume and surface labels.

    The table defines the regions, in ascending order of label id. An id that the volume lacks keeps
    its row, with a warning; an id that the table lacks is an error. ``len(atlas)`` is the number of
    regions.

    Parameters
    ----------
    table : path-like or DataFrame, optional
        Label ids and names; see :meth:`from_files`. An atlas with no volume takes its centroids
        from the columns ``x``, ``y`` and ``z``, in MNI millimetres.
    volume : path-like or image, optional
        The label volume, where 0 is background.
    surface : path-like, image or pair of them, optional
        A ``.dlabel.nii``, or a (left, right) pair of ``.annot`` or ``.label.gii`` files. Its labels
        are matched to the table by name, or else by id if the names do not contradict it.
    name : str, optional
        The name of the atlas in saved files; by default that of its file.

    Attributes
    ----------
    name : str
        The name of the atlas.
    template : str or None
        The template space, such as ``"MNI152NLin6Asym"``, if it is known.
    history : list of str
        The files that were read, and each later change, such as a resampling.

    Examples
    --------
    >>> import pandas as pd
    >>> from neuro import Atlas
    >>> atlas = Atlas(pd.DataFrame({"id": [2, 1], "name": ["V1_R", "V1_L"]}))
    >>> atlas.regions["hemisphere"].to_dict()
    {1: 'L', 2: 'R'}
    """

    def __init__(
        self,
        table: TableLike | None = None,
        volume: ImageLike | None = None,
        *,
        surface: SurfaceLike | None = None,
        name: str | None = None,
    ) -> None:
        if table is None and volume is None and surface is None:
            raise ValueError("Atlas needs table, volume or surface; all three are None.")
        self.label_volume: SparseLabelVolume | None = None
        self.surface: SurfaceLabels | None = None
        self.history: list[str] = []
        self.template = parse_template_name(volume)
        self.parent_regions: pd.DataFrame | None = None  # of a subset: the original table
        if volume is not None:
            self.label_volume, ids = read_label_volume(volume)
            self.history.append(f"volume: {get_file_name(volume)}")
            name = name or get_file_name(volume).split(".")[0]
        if surface is not None:
            self.surface, names = read_surface_labels(surface)
            files = surface if isinstance(surface, tuple | list) else [surface]
            self.history.append(f"surface: {format_list(map(get_file_name, files))}")
            name = name or _SURFACE_FILE_AFFIXES.sub("", get_file_name(files[0]))
        self.name = name or "custom"

        if table is not None:
            labels = read_label_table(table)
        else:
            index = pd.Index(names.index if volume is None else ids, name="id")
            labels = pd.DataFrame({"name": ""}, index=index)
        if volume is not None:
            labels = labels[labels.index != 0]  # in a volume, 0 is the background by any name
        self._regions = normalize_regions(labels)
        self._ids = self._regions.index.copy()
        add_schaefer_networks(self._regions, self._regions["name"])
        if self.label_volume is not None:
            self._align_volume(self.label_volume, ids)
        if self.surface is not None:
            self._align_surface(self.surface, names)
        check_schaefer_order(self._regions["name"], get_file_name(volume))
        check_hemispheres(self._regions)
        self._warn_on_absent_regions("the volume")

    @classmethod
    def from_files(cls, labels: ImageLike | SurfaceLike, table: TableLike | None = None) -> "Atlas":
        """Load any label volume or surface atlas.

        Parameters
        ----------
        labels : path-like, image or pair of them
            A volume of integer labels, where 0 and NaN are background; a ``.dlabel.nii``; or a
            (left, right) pair of ``.annot`` or ``.label.gii`` files. Where a pair's ids overlap,
            the right ids continue after the left ones. The result of a nilearn fetcher is passed to
            :meth:`from_nilearn`.
        table : path-like or DataFrame, optional
            A BIDS ``dseg.tsv``, a CSV or Excel sheet, or a look-up table with an id and a name on
            each line. Further columns become groupings. Without it, a surface's regions keep the
            names in its file, and a volume's are named by id.

        Returns
        -------
        Atlas
            The regions, with their volume or surface labels.

        Raises
        ------
        ValueError
            If the volume has a label that `table` lacks.
        """
        if isinstance(labels, Mapping) and table is None:
            return cls.from_nilearn(labels)
        if is_surface(labels):
            return cls(table, surface=cast(SurfaceLike, labels))
        return cls(table, cast(ImageLike, labels))

    @classmethod
    def from_nilearn(cls, fetched: Mapping[str, object]) -> "Atlas":
        """Load a label atlas from nilearn, such as AAL, Schaefer or Harvard-Oxford.

        Parameters
        ----------
        fetched : sklearn.utils.Bunch
            The result of a fetcher, such as ``nilearn.datasets.fetch_atlas_schaefer_2018``.

        Returns
        -------
        Atlas
            The regions, with their volume.

        Raises
        ------
        ValueError
            If the atlas is probabilistic, or has only a surface or coordinates.
        """
        if not isinstance(fetched, Mapping) or "lut" not in fetched or "maps" not in fetched:
            raise ValueError(
                "fetched must be a label atlas from nilearn, with `maps` and `lut`. Probabilistic, "
                "surface and coordinate atlases have no label volume; fetch a deterministic one."
            )
        table = pd.DataFrame(fetched["lut"])[["index", "name"]]
        atlas = cls(table, cast(ImageLike, fetched["maps"]))
        # nilearn's default for an unknown template is "MNI?".
        atlas.template = atlas.template or str(fetched.get("template", "")).rstrip("?") or None
        return atlas

    @classmethod
    def from_state(cls, state: AtlasState) -> "Atlas":
        """Restore a saved atlas, without reading files or validating it."""
        atlas = cls.__new__(cls)
        vars(atlas).update(vars(state))
        atlas._regions, atlas._ids = vars(atlas).pop("regions"), state.regions.index.copy()
        return atlas

    def get_state(self) -> AtlasState:
        return AtlasState(*(getattr(self, field.name) for field in fields(AtlasState)))

    def __len__(self) -> int:
        return len(self._ids)

    def __repr__(self) -> str:
        grid = "no volume" if self.label_volume is None else self.label_volume.grid
        surface = "" if self.surface is None else f", {self.surface}"
        return f"<Atlas {self.name}: {len(self)} regions, {grid}{surface}>"

    @property
    def regions(self) -> pd.DataFrame:
        """A DataFrame of the regions by ascending label id: name, hemisphere, x, y, z, groupings.

        Add a column to add a grouping.
        """
        if not self._regions.index.equals(self._ids):
            raise ValueError(
                "The rows of atlas.regions were reordered or dropped in place, so they no longer "
                "match the features. Load the atlas again; use atlas.subset to drop regions."
            )
        return self._regions

    @property
    def volume(self) -> nib.Nifti1Image | None:
        """The label volume as a ``nibabel.Nifti1Image``, or None if the atlas has none."""
        if self.label_volume is None:
            return None
        if 0 in self._ids:
            raise ValueError(
                "This atlas has a region with id 0, which is the background in a label volume. "
                "Number the table's regions from 1."
            )
        labels = self.label_volume.fill_volume(self._ids.to_numpy(np.int32))
        image = self.label_volume.grid.create_image(labels)
        image.header.set_intent("label")
        return image

    def subset(self, ids: Iterable[int]) -> "Atlas":
        """Keep only some regions.

        Parameters
        ----------
        ids : iterable of int
            Distinct label ids from the index of :attr:`regions`.

        Returns
        -------
        Atlas
            A copy with those regions by ascending id, with a warning if `ids` has another order.

        Examples
        --------
        >>> import neuro
        >>> len(neuro.brainnetome().subset(range(1, 211)))  # the cortex
        210
        """
        requested = pd.Index(list(ids))
        requirement = "ids must be distinct label ids from atlas.regions.index"
        unknown = requested if requested.dtype == bool else requested[~requested.isin(self._ids)]
        if len(unknown):
            raise ValueError(f"{requirement}; {format_list(unknown)} are not among them.")
        if requested.empty or requested.has_duplicates:
            raise ValueError(f"{requirement}; got {format_list(requested) or 'none'}.")
        if not requested.is_monotonic_increasing:
            warn_caller("subset orders the regions by ascending id, not in the order of ids.")
        is_kept = self._ids.isin(requested)
        volume = self.label_volume
        if volume is not None:
            volume = volume.relabel_regions(self._ids[is_kept].get_indexer(self._ids))
        atlas = self._derive_atlas(volume, f"subset of {is_kept.sum()} regions", is_kept)
        if self.parent_regions is None:
            atlas.parent_regions = self.regions.copy()
        return atlas

    def resample_to(self, image: ImageLike, *, aligned: bool = False) -> "Atlas":
        """Resample the volume to an image's grid, by nearest neighbour.

        This is not registration: the image must already be in the atlas's space. A region that
        the new grid loses keeps its row, with a warning.

        Parameters
        ----------
        image : path-like or image
            A scan or mask on the target grid.
        aligned : bool, default=False
            Whether `image` is aligned with the atlas, although its file name or grid is that of
            another template. The result then accepts all scans in that template.

        Returns
        -------
        Atlas
            A copy with the resampled volume.

        Raises
        ------
        ValueError
            If ``image`` is in another template space than the atlas, and ``aligned`` is False.
        """
        source = self.get_label_volume()
        _, grid = open_image(image, "image")
        template = parse_template_name(image)
        expected = self.template
        if not grid.is_equal(source.grid):  # only then are the grids evidence of two spaces
            template = template or infer_template(grid)
            if template and not expected and is_mni_volume(source):
                expected = "MNI"
        if not aligned:
            check_template(template, expected, "image")
        grid = replace(grid, code=source.grid.code)
        if not is_template_grid(grid) and is_mni_volume(source):
            grid = replace(grid, code=MNI)  # the source grid was the only evidence of MNI space
        labels = resample_volume(source.to_label_array(), source.grid, grid)
        volume = SparseLabelVolume.from_label_array(labels, grid)
        if not volume.voxels.size:
            raise ValueError(
                f"image ({grid}) overlaps no region of the atlas ({source.grid}). "
                "Register the scans to the atlas's space first."
            )
        atlas = self._derive_atlas(volume, f"resampled to {grid}")
        if aligned and template:
            atlas.template = template
            atlas.history.append(f"stated to be aligned with {template}")
        atlas._warn_on_absent_regions("the resampled volume")
        return atlas

    def with_spheres(self, radius: float = 5) -> "Atlas":
        """Approximate each region by a sphere around its centre.

        Parameters
        ----------
        radius : float, default=5
            The radius in millimetres, at most 50.

        Returns
        -------
        Atlas
            A copy whose volume holds the spheres, in 2 mm voxels.

        Examples
        --------
        >>> import neuro
        >>> neuro.brainnetome().with_spheres().volume.shape
        (91, 109, 91)
        """
        if not 0 < radius <= 50:
            raise ValueError(f"radius must be above 0 and at most 50 mm; got {radius!r}.")
        in_mni = self.label_volume is None or is_mni_volume(self.label_volume)
        volume = create_spheres(self.compute_nodes(np.arange(len(self))), radius, in_mni)
        atlas = self._derive_atlas(volume, f"spheres of {radius:g} mm at the centroids")
        atlas._warn_on_absent_regions(f"spheres of {radius:g} mm")
        return atlas

    def extract(
        self,
        image: ImageLike | CiftiLike,
        confounds: Confounds | None = None,
        *,
        mask: ImageLike | CiftiLike | None = None,
        **cleaning: object,
    ) -> np.ndarray:
        """Extract each region's mean time series from a scan.

        Parameters
        ----------
        image : path-like or image
            A 3D or 4D scan on the atlas's grid, up to flipped axes; or a dtseries or dscalar on the
            mesh of its surface labels.
        confounds : DataFrame, ndarray or path-like, optional
            Nuisance regressors, one row per volume, to be regressed out of the signals.
        mask : path-like or image, optional
            Average only the voxels inside it. For a CIFTI scan it is a dscalar.
        **cleaning : dict
            Options of ``nilearn.signal.clean``, such as ``sample_mask``, ``detrend``,
            ``standardize``, ``high_pass`` and ``t_r``. No cleaning is applied by default, but
            ``sample_mask`` defaults to omitting the volumes that XCP-D interpolated in its file.

        Returns
        -------
        ndarray of shape (n_timepoints, n_regions)
            The signals. A region with no voxel gets NaN, with a warning.

        Raises
        ------
        ValueError
            If `image` is on another grid or template, or has NaN or infinite voxels in a region.

        Examples
        --------
        >>> import neuro
        >>> atlas = neuro.brainnetome().with_spheres()
        >>> atlas.extract(atlas.volume)[:, :3]
        array([[1., 2., 3.]])
        """
        check_cleaning_options(cleaning)
        average = self._average_cifti if is_cifti(image) else self._average_nifti
        signals, indices = average(image, mask)
        is_empty = np.bincount(indices[indices >= 0], minlength=len(self)) == 0
        invalid = ~np.isfinite(signals) & ~is_empty  # (time, regions)
        if invalid.any():
            raise ValueError(
                f"image has NaN or infinite voxels in {self.format_regions(invalid.any(0))}, in "
                f"volumes {format_list(np.flatnonzero(invalid.any(1)))}. Pass a mask that excludes "
                "them."
            )
        if is_empty.any():
            warn_caller(
                f"image has no voxels or vertices for {self.format_regions(is_empty)}, so their "
                "columns are NaN. Drop them with atlas.subset."
            )
        if "sample_mask" not in cleaning:
            retained = find_retained_volumes(image, len(signals))
            cleaning |= {} if retained is None else {"sample_mask": retained}
        if confounds is None and not cleaning:
            return signals
        return clean_signals(signals, confounds, cleaning)

    def _average_nifti(self, image: object, mask: object) -> tuple[np.ndarray, np.ndarray]:
        """Return the (time, regions) signals, and the region index of each averaged voxel."""
        scan, grid = open_image(cast(ImageLike, image), "image")
        for argument, source in (("image", scan), ("mask", mask)):
            check_template(parse_template_name(source), self.template, argument)
        volume = self.get_label_volume()
        if mask is not None or not grid.is_equal(volume.grid):
            labels = self.reorient_labels(grid, "image")
            if mask is not None:
                data, mask_grid = read_mask(cast(ImageLike, mask), "mask")
                if (reoriented := mask_grid.reorient_volume(data, grid)) is None:
                    raise ValueError(f"mask ({mask_grid}) must be on the grid of image ({grid}).")
                labels = labels * reoriented
            volume = SparseLabelVolume.from_label_array(labels, grid)
        chunks = read_chunks(scan.dataobj, grid.shape, "image")
        return average_voxels(chunks, volume, len(self)), volume.region_indices

    def _average_cifti(self, image: object, mask: object) -> tuple[np.ndarray, np.ndarray]:
        """Return the (time, regions) signals, and the region index, or -1, of each grayordinate."""
        scan = open_cifti(image, "image", ("dtseries", "dscalar"))
        indices = self.get_surface_labels().get_region_indices(scan.grayordinates, "image")
        if mask is not None:
            values = read_dscalar(mask, "mask", scan.grayordinates)
            if len(invalid := values[~np.isin(values, (0, 1))]):
                raise ValueError(f"mask must be 0 or 1; got {invalid[0]:g}. Threshold it first.")
            indices = np.where(values == 1, indices, -1)
        chunks = read_chunks(scan.data, (len(scan.rows),), "image")
        return average_grayordinates(chunks, indices, (len(scan.rows), len(self))), indices

    def format_regions(self, selection: np.ndarray, max_items: int = 8) -> str:
        """List regions for a message, given their indices or a boolean mask."""
        names = self.regions["name"].iloc[selection]
        return format_list((f"{name} (id {label})" for label, name in names.items()), max_items)

    def get_label_volume(self) -> SparseLabelVolume:
        """Return the labelled voxels; raise ValueError if the atlas has no volume."""
        if self.label_volume is not None:
            return self.label_volume
        if self.surface is not None:
            raise ValueError(
                f"This atlas has no volume, only labels on the {self.surface}. Use CIFTI scans, "
                "to_cifti and plot_surface, or load its volume too."
            )
        raise ValueError(
            "This atlas has no volume. Use neuro.fetch_brainnetome(), pass your own copy as "
            "`volume`, or approximate the regions with atlas.with_spheres()."
        )

    def get_surface_labels(self) -> SurfaceLabels:
        """Return the surface labels; raise ValueError if the atlas has none."""
        if self.surface is None:
            raise ValueError(
                "This atlas has no surface labels, which CIFTI files need. Use "
                "neuro.fetch_brainnetome(), or load a .dlabel.nii with Atlas.from_files."
            )
        return self.surface

    def has_centroids(self) -> np.ndarray:
        """Return whether each region's centroid is known."""
        return self.regions[XYZ].notna().all(axis=1).to_numpy()

    def compute_nodes(self, indices: np.ndarray) -> np.ndarray:
        """Return a point (n, 3) within each region: its centroid, unless that lies outside."""
        centroids = self.regions[XYZ].to_numpy(float)[indices]
        if (is_unknown := np.isnan(centroids).any(1)).any():
            raise ValueError(
                f"The atlas has no centroid for {self.format_regions(indices[is_unknown])}. Give "
                "it a volume that contains them, or the columns x, y and z in its table."
            )
        volume = self.label_volume
        return centroids if volume is None else volume.compute_nodes(indices, centroids)

    def reorient_labels(self, grid: Grid, argument: str) -> np.ndarray:
        """Return each voxel's region index plus 1 on ``grid``, the atlas's grid up to flips."""
        volume = self.get_label_volume()
        labels = volume.grid.reorient_volume(volume.to_label_array(), grid)
        if labels is None:
            raise ValueError(
                f"{argument} ({grid}) is not on the atlas's grid ({volume.grid}). The scans must "
                f"be in the atlas's space; if they are, use atlas.resample_to({argument}). "
                "Scans in native space must be registered first, which resampling does not do."
            )
        return labels

    def _align_volume(self, volume: SparseLabelVolume, ids: np.ndarray) -> None:
        """Match the volume's ``ids`` to the table's rows, and set the centroids from the volume."""
        if not len(ids):
            raise ValueError("volume has no labels: all its voxels are 0. Pass the atlas's volume.")
        indices = self._ids.get_indexer(ids)
        if (indices < 0).any():
            raise UnlistedLabelsError(
                f"volume has {len(ids)} labels and table has {len(self)} regions; table lacks the "
                f"ids {format_list(ids[indices < 0])}. Load the volume with its own table, whose "
                "ids are the volume's values: Atlas.from_files(volume, table)."
            )
        self.label_volume = replace(volume, region_indices=indices[volume.region_indices])
        self._regions.loc[ids, XYZ] = volume.compute_centroids(len(ids))

    def _align_surface(self, surface: SurfaceLabels, names: pd.Series) -> None:
        """Match the surface's labels to the table's rows, and add what the table lacks."""
        indices = match_surface_labels(names, self._regions)
        merge_surface_names(self._regions, names.set_axis(self._ids[indices]))
        surface = surface.relabel_regions(indices)
        self.surface = surface.add_subcortical_regions(self.label_volume, len(self))
        self._regions["hemisphere"] = merge_surface_hemispheres(self._regions, surface)
        if self.label_volume is None and not surface.has_mesh and surface.subcortical is not None:
            self.label_volume = surface.subcortical  # a dlabel of only voxels is also a volume
            self._regions[XYZ] = self.label_volume.compute_centroids(len(self))

    def _derive_atlas(
        self, volume: SparseLabelVolume | None, step: str, kept: np.ndarray | slice = slice(None)
    ) -> "Atlas":
        """Return a copy with another volume and only the ``kept`` regions, recording ``step``."""
        atlas = copy.copy(self)
        atlas._regions, atlas._ids = self.regions[kept].copy(), self._ids[kept]
        atlas.label_volume = volume
        if self.surface is not None:
            surface = self.surface.relabel_regions(atlas._ids.get_indexer(self._ids))
            atlas.surface = surface.add_subcortical_regions(volume, len(atlas))
        atlas.history = [*self.history, step]
        return atlas

    def _warn_on_absent_regions(self, volume_name: str) -> None:
        if self.label_volume is None:
            return
        is_absent = self.label_volume.count_voxels(len(self)) == 0
        if is_absent.any():
            warn_caller(
                f"{is_absent.sum()} of {len(self)} regions are absent from {volume_name}: "
                f"{self.format_regions(is_absent, 12)}. They keep their rows and columns."
            )


def check_atlas(atlas: object) -> Atlas:
    if not isinstance(atlas, Atlas):
        raise TypeError(
            f"atlas must be a neuro.Atlas; got {type(atlas).__name__}. "
            "Load it with Atlas.from_files or Atlas.from_nilearn."
        )
    return atlas
