"""Reconstruction of a map and its space from a saved directory, in any format version."""

import gzip
import os
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from nibabel.wrapstruct import WrapStructError

from neuro._atlas.atlas import Atlas, check_atlas
from neuro._atlas.regions import XYZ
from neuro._geometry.label_volume import SparseLabelVolume
from neuro._io.images import ImageLike, read_volume, translate_read_errors
from neuro._io.saved_map import read_saved_map
from neuro._io.serialization import Arrays, AtlasState, Json, deserialize_atlas
from neuro._io.tables import read_saved_tsv
from neuro._messages import format_list, warn_caller
from neuro._spaces.brain_map import BrainMap
from neuro._spaces.edges import EdgeSpace
from neuro._spaces.regions import RegionSpace
from neuro._spaces.space import Space
from neuro._spaces.voxels import VoxelSpace

_VERSION_1_IMAGE = "importance.nii.gz"


def load(
    folder: str | os.PathLike[str], *, atlas: Atlas | None = None, mask: ImageLike | None = None
) -> BrainMap[Space]:
    """Read the map that `BrainMap.save` wrote, with its space and atlas.

    Parameters
    ----------
    folder : path-like
        The directory of the saved map.
    atlas : Atlas, optional
        Only for a directory from release 0.1.0, which contains the atlas only as far as its image
        shows it. A warning says when it is needed.
    mask : path-like or image, optional
        Likewise, the mask of a voxel map from release 0.1.0.

    Returns
    -------
    BrainMap
        Its values are exact and signed, whichever `part` the saved images and tables show.

    Examples
    --------
    >>> import tempfile
    >>> import neuro
    >>> atlas = neuro.brainnetome().subset([1, 2]).with_spheres()
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     neuro.load(neuro.RegionSpace(atlas).map([0.5, -1]).save(directory)).values
    array([ 0.5, -1. ])
    """
    directory = Path(folder)
    sidecar, arrays = read_saved_map(directory)
    if sidecar["format_version"] == 1:
        with translate_read_errors(directory, LookupError):
            brain = _load_version_1(directory, sidecar, atlas, mask)
        if read_saved_map(directory)[0] != sidecar:  # its files are read one at a time
            raise ValueError(f"{directory} was overwritten while it was read. Load it again.")
        return brain
    if atlas is not None or mask is not None:
        raise ValueError(f"{directory} contains its own atlas and mask. Pass neither argument.")
    if sidecar["format_version"] > 2:
        return _restore_map(directory, sidecar, arrays)
    with translate_read_errors(directory, LookupError, TypeError):
        brain = _restore_map(directory, sidecar, arrays)
        _check_version_2(directory, sidecar, brain)
    return brain


def _restore_map(directory: Path, sidecar: Json, arrays: Arrays) -> BrainMap[Space]:
    settings = sidecar["space"]
    if settings["kind"] not in Space.registry:
        raise ValueError(
            f"{directory} contains a map of {settings['kind']}, and the known spaces are "
            f"{format_list(Space.registry)}. Import the module that defines its space first."
        )
    atlas = Atlas.from_state(deserialize_atlas(arrays)) if "atlas" in arrays else None
    space = Space.registry[settings["kind"]].from_saved(atlas, settings, arrays)
    meaning = {key: sidecar[key] for key in ("quantity", "direction") if key in sidecar}
    return BrainMap(space, arrays["values"], **meaning)


def _check_version_2(directory: Path, sidecar: Json, brain: BrainMap[Space]) -> None:
    """Reject an archive from another save than the sidecar, which alone has the order of edges."""
    space, path = brain.space, directory / "edges.tsv"
    value_count = space.shape[0] if space.edge_list is None else len(space.edge_list)
    if list(space.shape) != sidecar["space"]["shape"] or len(brain.values) != value_count:
        raise ValueError(
            f"{directory / 'map.npz'} is from another save than importance.json. Copy the "
            "directory again."
        )
    if space.edge_list is None:
        return
    try:
        expected = _read_edges(path).dropna()
    except (OSError, ValueError):  # the table is only evidence, and no part of the map
        return
    # The user may have sorted, filtered or rounded the table in a spreadsheet.
    actual = brain.edges()["importance"].reindex(expected.index)
    if not np.allclose(actual, expected, rtol=0, atol=0.01 * np.abs(brain.values).max()):
        raise ValueError(
            f"{path} and map.npz have different edges, so the files are from different saves. "
            "Copy the directory again, or move edges.tsv elsewhere if you changed its values."
        )


def _read_edges(path: Path) -> pd.Series:
    columns = ["source", "target"]
    return read_saved_tsv(path, columns).set_index(columns)["importance"]


def _read_regions(path: Path, region_count: int) -> pd.DataFrame:
    """Read a table of regions in any row order, and reject an incomplete one."""
    table = read_saved_tsv(path, ["id", "name", "n_features", *XYZ]).set_index("id").sort_index()
    ids = table.index[table["n_features"].notna()]  # the last column
    if not (len(table) == ids.nunique() == region_count and ids.dtype.kind == "i"):
        raise ValueError(
            f"{path} must have one whole row for each of the {region_count} regions that "
            f"importance.json states; it has {len(table)} rows. Copy it again."
        )
    return table


def _read_image(path: Path) -> nib.Nifti1Image:
    """Decompress the whole file, since nibabel stops before gzip's checksum."""
    with translate_read_errors(path, gzip.BadGzipFile, WrapStructError):
        return nib.Nifti1Image.from_bytes(gzip.decompress(path.read_bytes()))


def _load_version_1(
    directory: Path, sidecar: Json, atlas: Atlas | None, mask: ImageLike | None
) -> BrainMap[Space]:
    """Rebuild a map from its tables and image, since release 0.1.0 saved no atlas or mask."""
    settings, part = sidecar["space"], sidecar["aggregation"]["volume"]["part"]
    if part != "signed" and settings["kind"] != "edges":
        warn_caller(
            f"{directory} was saved by release 0.1.0 with part={part!r}, so it has only that part."
        )
    table = None
    if sidecar["atlas"] is not None:
        table = _read_regions(directory / "regions.tsv", sidecar["atlas"]["n_regions"])
        if atlas is not None:
            _check_same_regions(check_atlas(atlas).regions["name"], table["name"])
    if table is None or settings["kind"] == "voxels":
        return _load_version_1_voxels(directory, sidecar, atlas, mask)

    should_recover_volume = atlas is None and _VERSION_1_IMAGE in sidecar["files"]
    if atlas is None:
        regions, saved = table.drop(columns=["importance", "n_features"]), sidecar["atlas"]
        atlas = Atlas.from_state(AtlasState(regions, saved["name"], saved["history"]))
    brain: BrainMap[Space]
    if settings["kind"] == "edges":
        edges = _read_edges(directory / "edges.tsv")
        with translate_read_errors(directory / "edges.tsv", ValueError):
            brain = EdgeSpace.from_saved(atlas, settings, {}).map(edges)
    else:
        brain = RegionSpace(atlas).map(table["importance"].to_numpy())
    if should_recover_volume:
        region_values = table["importance"].to_numpy(np.float32)
        atlas.label_volume = _recover_label_volume(directory, brain, region_values)
    return brain


def _check_same_regions(actual: pd.Series, expected: pd.Series) -> None:
    if actual.to_dict() != expected.to_dict():
        raise ValueError(
            f"atlas has {len(actual)} regions ({format_list(actual, 3)}), and the saved map "
            f"{len(expected)} ({format_list(expected, 3)}). Pass the atlas that it was made with, "
            "which importance.json describes."
        )


def _recover_label_volume(
    directory: Path, brain: BrainMap[Space], region_values: np.ndarray
) -> SparseLabelVolume | None:
    """Assign each voxel of the saved image to the nearest region that has its value."""
    from scipy.spatial import KDTree

    atlas, path = brain.space.get_atlas(), directory / _VERSION_1_IMAGE
    centroids, has_centroid = atlas.regions[XYZ].to_numpy(float), atlas.has_centroids()
    data, grid = read_volume(_read_image(path), _VERSION_1_IMAGE)
    voxels = np.flatnonzero(data.ravel(order="F"))
    voxel_values = data.ravel(order="F")[voxels]
    indices = np.full(len(voxels), -1)
    for value in np.unique(voxel_values):
        candidates = np.flatnonzero((region_values == value) & has_centroid)
        if not len(candidates):
            raise ValueError(f"{path} has the value {value:g}, which its regions.tsv does not.")
        has_value = voxel_values == value
        _, nearest = KDTree(centroids[candidates]).query(grid.get_coordinates(voxels[has_value]))
        indices[has_value] = candidates[nearest]
    volume = SparseLabelVolume(grid, voxels, indices)

    is_shifted = ~np.isclose(volume.compute_centroids(len(atlas)), centroids, atol=1e-3).all(axis=1)
    is_zero, is_tied = region_values == 0, pd.Index(region_values).duplicated(keep=False)
    is_ambiguous = has_centroid & (is_zero | (is_shifted & is_tied))
    if not is_ambiguous.any():
        return volume
    # Regions that tie in this image may differ in another part of the map.
    parts = np.column_stack([brain.regions(part)["importance"] for part in ("signed", "abs")])
    tied_values = np.unique(region_values[is_ambiguous])
    groups = (parts[is_ambiguous & (region_values == value)] for value in tied_values)
    is_always_tied = all((group == group[0]).all() for group in groups)
    is_usable = len(voxels) and is_always_tied and not parts[is_ambiguous & is_zero].any()
    outcome = (
        "The images are correct, but not those outlines" if is_usable else "So there are no images"
    )
    warn_caller(
        f"Release 0.1.0 saved no atlas, and {path} does not show the outlines of "
        f"{atlas.format_regions(is_ambiguous, 4)}. {outcome}; pass atlas= to restore them."
    )
    return volume if is_usable else None


def _load_version_1_voxels(
    directory: Path, sidecar: Json, atlas: Atlas | None, mask: ImageLike | None
) -> BrainMap[Space]:
    image = _read_image(directory / _VERSION_1_IMAGE)
    data, grid = read_volume(image, _VERSION_1_IMAGE)
    (voxel_count,) = sidecar["space"]["shape"]
    if atlas is None and sidecar["atlas"] is not None:
        warn_caller(f"Release 0.1.0 saved no atlas in {directory}. Pass atlas= for region tables.")
    zero_count = voxel_count - np.count_nonzero(data)
    if zero_count < 0:
        raise ValueError(
            f"The image in {directory} has more than the {voxel_count:,} voxels that "
            "importance.json states, so it is from another save. Copy the directory again."
        )
    if mask is None and zero_count:
        if atlas is not None or zero_count == voxel_count:  # region means would omit the zeros
            raise ValueError(f"Release 0.1.0 saved no mask in {directory}. Pass mask= too.")
        warn_caller(
            f"Release 0.1.0 saved no mask in {directory}, so values omits the {zero_count:,} "
            "voxel(s) that are 0. The images are correct; pass mask= to restore every feature."
        )
    nonzero_mask = grid.create_image((data != 0).astype(np.uint8))
    space = VoxelSpace(nonzero_mask if mask is None else mask, atlas)
    brain = space.map(image)
    covers_image = np.count_nonzero(brain.values) == voxel_count - zero_count
    if mask is not None and not (space.shape == (voxel_count,) and covers_image):
        raise ValueError(
            f"mask ({space.shape[0]:,} voxels) is not the one that the map in {directory} was made "
            f"with ({voxel_count:,} voxels)."
        )
    return brain
