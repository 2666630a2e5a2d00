"""Readers for surface labels (dlabel, .annot, .label.gii) and for cortical meshes."""

import os
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import TypeAlias, cast
from xml.parsers.expat import ExpatError

import nibabel as nib
import numpy as np
import pandas as pd
from nibabel.cifti2 import LabelAxis

from neuro._docstrings import fill_doc
from neuro._geometry.hemispheres import UNASSIGNED, parse_hemisphere
from neuro._geometry.surface import Hemisphere, Mesh, SurfaceLabels, get_mesh_name
from neuro._io.cifti import CiftiLike, is_cifti, open_cifti
from neuro._io.downloads import PathLike, fetch_file, find_cached_file
from neuro._io.label_table import BACKGROUND_NAME
from neuro._messages import format_list

HemisphereLike: TypeAlias = PathLike | nib.GiftiImage
SurfaceLike: TypeAlias = CiftiLike | Sequence[HemisphereLike]
MeshLike: TypeAlias = Mesh | PathLike | Sequence[PathLike]

_NON_CORTICAL_NAME = r"(?i)\?+|([lr]h?[._])?(unknown|background)|.*medial.?wall.*"
_SURFACE_FORMATS = "a .dlabel.nii, or a (left, right) pair of .annot or .label.gii files"
_FS_LR = "fs_LR_32k"
_FS_LR_SHA256 = {
    "L.inflated.surf.gii": "375946dadb7d696377c2e7fa0a8372d3a61afda1db492b8bceea157f2d2de399",
    "R.inflated.surf.gii": "cde04ebddf0043328894a27026a51d3060755c25163c046e821884ce10c1adf4",
    "L.midthickness.surf.gii": "15d0621c87193972e6788fbc489b4ecf9d88a49b73789b31c242483e50ad3b7b",
    "R.midthickness.surf.gii": "3314d8150f75ca3cdb6f9d7fa0a4ea49d57fb681dbb2bd562eb73a350f5301f6",
    "LR.sulc.dscalar.nii": "115fdaef86a320d3d0e7e2366b00232992315d72d03db88fd3d64c503f8bc31b",
}
_FS_LR_MIRRORS = [
    "https://raw.githubusercontent.com/DiedrichsenLab/fs_LR_32/"
    "8ad85c20b95dcab5c8935a85eeb634b35db833ae/"
]

_fetched_meshes: dict[str, Mesh] = {}  # lets load_mesh find a mesh from any data_dir by its name


def _is_hemisphere_path(labels: object) -> bool:
    return isinstance(labels, str | os.PathLike) and str(labels).endswith((".annot", ".gii"))


def is_surface(labels: object) -> bool:
    is_gifti_or_pair = isinstance(labels, tuple | list | nib.GiftiImage)
    return is_gifti_or_pair or _is_hemisphere_path(labels) or is_cifti(labels)


def read_surface_labels(labels: SurfaceLike) -> tuple[SurfaceLabels, pd.Series]:
    """Return the labels, and the name of each of their regions, indexed by ascending id."""
    if isinstance(labels, tuple | list) and len(labels) == 2:
        return _read_label_pair(*labels)
    if is_surface(labels) and not is_cifti(labels):
        raise ValueError(f"surface needs both hemispheres: {_SURFACE_FORMATS}; got {labels}.")
    dlabel = open_cifti(labels, "surface", ("dlabel",))
    atlases = cast(LabelAxis, dlabel.rows)
    if len(atlases) > 1:
        raise ValueError(
            f"surface contains {len(atlases)} atlases ({format_list(atlases.name)}). Extract one "
            "with wb_command -cifti-merge."
        )
    names_by_key = {key: name for key, (name, _) in atlases.label[0].items()}
    indices, names = _index_label_keys(dlabel.read_data("surface")[0], names_by_key)
    return SurfaceLabels.from_grayordinates(indices, dlabel.grayordinates, "surface"), names


def _index_label_keys(
    keys: np.ndarray, names_by_key: Mapping[int, str]
) -> tuple[np.ndarray, pd.Series]:
    """Return each key's index among the regions that occur, or -1, and their names by key."""
    keys = np.nan_to_num(keys)
    if (is_fractional := keys != np.rint(keys)).any():
        raise ValueError(
            f"surface must contain integer labels; got {keys[is_fractional][0]:g}, as after "
            "smoothing. Use the original labels."
        )
    present = np.unique(keys[keys >= 0]).astype(np.int64)
    names = pd.Series([names_by_key.get(key, "") for key in present], present, object)
    is_background = (present == 0) & names.str.fullmatch(BACKGROUND_NAME)
    names = names[~(is_background | names.str.fullmatch(_NON_CORTICAL_NAME))]
    if names.empty:
        raise ValueError("surface contains no regions, only background.")
    return names.index.get_indexer(keys.astype(np.int64)), names


def _read_label_pair(
    left: HemisphereLike, right: HemisphereLike
) -> tuple[SurfaceLabels, pd.Series]:
    left_indices, left_names = _read_hemisphere_labels(left, "L")
    right_indices, right_names = _read_hemisphere_labels(right, "R")
    if left_names.index.isin(right_names.index).any():  # each hemisphere is numbered separately
        right_names.index += left_names.index[-1] + (right_names.index[0] == 0)
    if left_names.isin(right_names).any():
        left_names, right_names = _add_suffix(left_names, "L"), _add_suffix(right_names, "R")
    names = pd.concat([left_names, right_names])
    right_indices = np.where(right_indices < 0, -1, right_indices + len(left_names))
    surface = SurfaceLabels(get_mesh_name(len(left_indices)), left_indices, right_indices)
    sorted_names = names.sort_index()
    return surface.relabel_regions(sorted_names.index.get_indexer(names.index)), sorted_names


def _add_suffix(names: pd.Series, hemisphere: str) -> pd.Series:
    is_unmarked = (names != "") & (names.map(parse_hemisphere) == UNASSIGNED)
    return names.mask(is_unmarked, names + f"_{hemisphere}")


def _read_hemisphere_labels(labels: HemisphereLike, side: str) -> tuple[np.ndarray, pd.Series]:
    if isinstance(labels, nib.GiftiImage):
        return _read_gifti_labels(labels, side)
    if not _is_hemisphere_path(labels):
        actual = labels if isinstance(labels, str | os.PathLike) else type(labels).__name__
        raise ValueError(f"surface must be {_SURFACE_FORMATS}; got {actual} in a pair.")
    path = Path(labels).expanduser()
    _check_pair_order(path.name, side, path.name)
    try:
        if path.suffix == ".annot":
            keys, _, names = nib.freesurfer.read_annot(path)
            return _index_label_keys(keys, {key: name.decode() for key, name in enumerate(names)})
        image = nib.GiftiImage.from_filename(path)
    except (IndexError, ValueError, ExpatError) as error:
        raise ValueError(f"{path} is not a readable label file: {error}") from error
    return _read_gifti_labels(image, side)


def _read_gifti_labels(image: nib.GiftiImage, side: str) -> tuple[np.ndarray, pd.Series]:
    file_name = Path(image.get_filename() or "the GIFTI image").name
    shapes = [array.data.shape for array in image.darrays]
    if len(shapes) != 1 or np.squeeze(image.darrays[0].data).ndim != 1:
        raise ValueError(
            f"{file_name} must contain one label per vertex, as a .label.gii does; got arrays of "
            f"shapes {format_list(shapes, 3)}. Pass a .surf.gii to a figure, as mesh."
        )
    _check_pair_order(image.meta.get("AnatomicalStructurePrimary", ""), side, file_name)
    names = {label.key: getattr(label, "label", "") or "" for label in image.labeltable.labels}
    return _index_label_keys(image.darrays[0].data.ravel(), names)


def _check_pair_order(marked_text: str, expected: str, file_name: str) -> None:
    if (actual := parse_hemisphere(marked_text)) not in (expected, UNASSIGNED):
        raise ValueError(
            f"surface must be ordered (left, right), but {file_name} is for hemisphere {actual} "
            f"and was passed for {expected}."
        )


@fill_doc
def fetch_fs_lr(*, data_dir: PathLike | None = None, mirrors: Sequence[str] | None = None) -> Mesh:
    """Return the fs_LR 32k mesh of CIFTI files, which is downloaded once and checksummed.

    The files are the Diedrichsen lab's, and derive from the Human Connectome Project.

    Parameters
    ----------
    data_dir : path-like, optional
        The cache is its ``fs_LR_32k`` subdirectory. The default is nilearn's data directory.
    %(mirrors)s

    Returns
    -------
    object
        Both hemispheres, as a `mesh` for `plot_surface`, which also finds them by itself.

    Raises
    ------
    %(download_error)s

    References
    ----------
    Van Essen et al. (2012). https://doi.org/10.1093/cercor/bhr291

    Examples
    --------
    >>> import neuro
    >>> mesh = neuro.fetch_fs_lr()  # doctest: +SKIP
    """
    hint = "Pass your own left and right surfaces to a figure as `mesh`."
    mirrors = _FS_LR_MIRRORS if mirrors is None else mirrors
    paths = [
        fetch_file(f"{_FS_LR}/fs_LR.32k.{name}", checksum, data_dir, mirrors, hint)
        for name, checksum in _FS_LR_SHA256.items()
    ]
    _fetched_meshes[_FS_LR] = _read_fs_lr(*paths)
    return _fetched_meshes[_FS_LR]


def has_mesh(name: str) -> bool:
    """Return whether a named mesh can be loaded without a download."""
    return name == "fsaverage5" or (name == _FS_LR and _load_cached_fs_lr() is not None)


def load_mesh(source: MeshLike) -> Mesh:
    """Load a mesh by name, from a directory of fs_LR files or from two files, with no download."""
    if isinstance(source, Mesh):
        return source
    if isinstance(source, tuple | list) and len(source) == 2:
        return _read_mesh_pair(*source)
    if source == "fsaverage5":
        return _load_fsaverage5()
    if source == _FS_LR:
        if (mesh := _load_cached_fs_lr()) is None:
            raise ValueError(
                "The fs_LR 32k mesh has not been downloaded. Call neuro.fetch_fs_lr() once, or "
                "pass your own surfaces as mesh=(left, right)."
            )
        return mesh
    if isinstance(source, str | os.PathLike) and Path(source).is_dir():
        directory = Path(source).resolve()
        return _read_fs_lr(*(directory / f"fs_LR.32k.{name}" for name in _FS_LR_SHA256))
    raise ValueError(
        f"mesh must be 'fsaverage5', 'fs_LR_32k', or a (left, right) pair of surface files; got "
        f"{source!r}. Other meshes are not supplied, so pass their files."
    )


def _load_cached_fs_lr() -> Mesh | None:
    if _FS_LR in _fetched_meshes:
        return _fetched_meshes[_FS_LR]
    paths = [
        find_cached_file(f"{_FS_LR}/fs_LR.32k.{name}", checksum, None)
        for name, checksum in _FS_LR_SHA256.items()
    ]
    return _read_fs_lr(*paths) if all(paths) else None


@cache
def _read_fs_lr(*paths: Path) -> Mesh:
    """Read the mesh from ``paths``, which are in the order of ``_FS_LR_SHA256``."""
    argument = "the sulcal depth"
    depth = open_cifti(paths[4], argument, ("dscalar",))
    # HCP's depth is positive on gyri. The appended 0 is for the medial wall, whose index is -1.
    sulc = np.append(-depth.read_data(argument)[0], 0)
    columns = np.arange(len(sulc) - 1)
    vertex_columns = SurfaceLabels.from_grayordinates(columns, depth.grayordinates, argument)
    hemispheres = []
    for side, indices in enumerate((vertex_columns.left, vertex_columns.right)):
        inflated, faces = _read_triangles(paths[side])
        midthickness, _ = _read_triangles(paths[2 + side])
        hemispheres.append(Hemisphere(inflated, midthickness, faces, sulc[indices]))
    return Mesh(_FS_LR, *hemispheres)


@cache
def _load_fsaverage5() -> Mesh:
    from nilearn.datasets import fetch_surf_fsaverage
    from nilearn.surface import load_surf_data

    files = fetch_surf_fsaverage("fsaverage5")  # bundled with nilearn, so there is no download
    hemispheres = []
    for side in ("left", "right"):
        inflated, faces = _read_triangles(files[f"infl_{side}"])
        pial, white = (_read_triangles(files[f"{name}_{side}"])[0] for name in ("pial", "white"))
        sulc = load_surf_data(files[f"sulc_{side}"])
        hemispheres.append(Hemisphere(inflated, (pial + white) / 2, faces, sulc))
    return Mesh("fsaverage5", *hemispheres)


def _read_mesh_pair(left: PathLike, right: PathLike) -> Mesh:
    hemispheres = []
    for path in (left, right):
        points, faces = _read_triangles(path)
        hemispheres.append(Hemisphere(points, points, faces, np.zeros(len(points))))
    left_x, right_x = (hemisphere.inflated[:, 0].mean() for hemisphere in hemispheres)
    if left_x > right_x + 20:  # FreeSurfer centres each inflated hemisphere on 0
        raise ValueError(f"mesh must be (left, right), but {left} lies to the right of {right}.")
    return Mesh(get_mesh_name(len(hemispheres[0].inflated)), *hemispheres)


def _read_triangles(path: PathLike) -> tuple[np.ndarray, np.ndarray]:
    from nilearn.surface import load_surf_mesh

    mesh = load_surf_mesh(os.fspath(path))
    return np.asarray(mesh.coordinates, float), np.asarray(mesh.faces, np.intp)
