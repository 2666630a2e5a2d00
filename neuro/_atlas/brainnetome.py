"""The Brainnetome Atlas: its packaged table, and the download of its volume and surface."""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np

from neuro._atlas.atlas import Atlas, UnlistedLabelsError
from neuro._atlas.regions import XYZ
from neuro._atlas.surface_names import ConflictingNamesError
from neuro._docstrings import fill_doc
from neuro._geometry.grid import MNI
from neuro._geometry.mni import infer_template
from neuro._io.downloads import fetch_file, is_writable
from neuro._io.images import ImageLike
from neuro._io.surfaces import SurfaceLike, fetch_fs_lr
from neuro._messages import check_choice, warn_caller

_DATA = Path(__file__).parents[1] / "data"
_SHA256 = {
    1: "0d90d084952bdbddf417abb457f4eec016cbb95dfd53a4801713806da5646ba3",
    2: "fe5f69ed40875ad88687fe53302391c0b24a87fa6145bf72b2377e49521c65a5",
    3: "e8f504d39c6f8c8071dd3aad01849a33023f036469763197c9ebb0b413ba8349",
}
_MIRRORS = {  # commit-pinned copies, with the resolutions that each has
    "https://raw.githubusercontent.com/RosalindFok/Brainnetome4Depression/"
    "eb211c6462346d0edb1909e581d44ef62f301986/BN_Atlas/": (1, 2, 3),
    "https://raw.githubusercontent.com/floristijhuis/HCP-rfMRI-repository/"
    "2926b9c6874f22ad41e59633aafa6662f34ba2ab/Atlases/Brainnetome/info/": (2,),
}
# The atlas authors' cortex and 2 mm volume, merged on the 91,282 grayordinates of HCP and fMRIPrep.
_SURFACE = "fsaverage.BN_Atlas.32k_fs_LR_246regions.dlabel.nii"
_SURFACE_SHA256 = "73b522e7ba34ec169848c69e133023b3498312f9ec96a08f6b8bbf0023d7c65f"
_SURFACE_MIRRORS = [
    "https://raw.githubusercontent.com/floristijhuis/HCP-rfMRI-repository/"
    "2926b9c6874f22ad41e59633aafa6662f34ba2ab/Atlases/Brainnetome/"
]
_GYRI = {
    "SFG": "superior frontal gyrus",
    "MFG": "middle frontal gyrus",
    "IFG": "inferior frontal gyrus",
    "OrG": "orbital gyrus",
    "PrG": "precentral gyrus",
    "PCL": "paracentral lobule",
    "STG": "superior temporal gyrus",
    "MTG": "middle temporal gyrus",
    "ITG": "inferior temporal gyrus",
    "FuG": "fusiform gyrus",
    "PhG": "parahippocampal gyrus",
    "pSTS": "posterior superior temporal sulcus",
    "SPL": "superior parietal lobule",
    "IPL": "inferior parietal lobule",
    "PCun": "precuneus",
    "PoG": "postcentral gyrus",
    "INS": "insular gyrus",
    "CG": "cingulate gyrus",
    "MVOcC": "medioventral occipital cortex",
    "LOcC": "lateral occipital cortex",
    "Amyg": "amygdala",
    "Hipp": "hippocampus",
    "BG": "basal ganglia",
    "Tha": "thalamus",
}
_TEMPLATE = "MNI152NLin6Asym"
_CORTICAL_COUNT, _MIN_CORTICAL_COUNT = 210, 200  # a coarse mesh may lose a few regions
_MAX_SHIFT_MM, _MAX_SCATTER_MM = 2.5, 20  # median distances from the published centroids


@fill_doc
def brainnetome(volume: ImageLike | None = None, surface: SurfaceLike | None = None) -> Atlas:
    """Return the 246 regions of the Brainnetome Atlas, with no network access.

    The groupings are ``gyrus`` (24), ``lobe`` (7) and ``network`` (Yeo's 7, ``"Subcortical"``, and
    ``"Unassigned"`` for three cortical regions). ``code`` is the atlas authors' other name for each
    region, such as ``SFG_L_7_1``, and ``full_name`` is its unabbreviated name.

    Parameters
    ----------
    volume : path-like or image, optional
        Your copy of the label volume, at any resolution. Without it there are tables and connectome
        figures, and `Atlas.with_spheres` approximates the volume.
    surface : path-like, image or pair of them, optional
        Your copy of the surface labels: a ``.dlabel.nii``, or a (left, right) pair of ``.annot`` or
        ``.label.gii`` files. Where they contain only the cortex, the volume gives the other 36.

    Returns
    -------
    Atlas
        The regions, with label ids 1 to 246.

    Raises
    ------
    ValueError
        If `volume` or `surface` is another atlas.

    References
    ----------
    %(fan)s

    Examples
    --------
    >>> import neuro
    >>> neuro.brainnetome().regions.loc[211, ["name", "gyrus", "lobe"]].tolist()
    ['mAmyg_L', 'Amyg', 'Subcortical']
    """
    try:
        atlas = Atlas(_DATA / "brainnetome.tsv", volume, surface=surface, name="Brainnetome")
    except UnlistedLabelsError as error:
        raise ValueError(
            f"{error} If this is Brainnetome with a cerebellum added, take its 246 regions with "
            "neuro.brainnetome(neuro.Atlas.from_files(volume).subset(range(1, 247)).volume)."
        ) from None
    except ConflictingNamesError as error:
        raise ValueError(
            "surface is not the Brainnetome Atlas: its labels have other names. Load it with "
            "Atlas.from_files(surface)."
        ) from error
    regions = atlas.regions
    sides = regions["hemisphere"].map({"L": "Left ", "R": "Right "})
    regions["full_name"] = sides + regions["gyrus"].map(_GYRI) + ", " + regions["description"]
    if atlas.surface is not None:
        cortical_count = atlas.surface.count_vertices(len(atlas)).any(axis=0).sum()
        if not _MIN_CORTICAL_COUNT <= cortical_count <= _CORTICAL_COUNT:
            raise ValueError(
                f"surface is not the Brainnetome Atlas: it has {cortical_count} cortical regions, "
                f"not {_CORTICAL_COUNT}. Load it with Atlas.from_files(surface)."
            )
    if (labels := atlas.label_volume) is None:
        return atlas
    is_present = labels.count_voxels(len(atlas)) > 0
    shifts = (regions[XYZ] - brainnetome().regions[XYZ]).to_numpy()[is_present]
    # In a native-space copy all regions share one shift, which another atlas's regions do not.
    scatter = _compute_median_norm(shifts - np.median(shifts, axis=0))
    if scatter > _MAX_SCATTER_MM:
        raise ValueError(
            f"volume is not the Brainnetome Atlas: its labels lie about {scatter:.0f} mm from "
            "the regions with the same ids. Load it with Atlas.from_files(volume, table)."
        )
    if _compute_median_norm(shifts) < _MAX_SHIFT_MM:  # the published files are coded "aligned"
        atlas.label_volume = replace(labels, grid=replace(labels.grid, code=MNI))
        atlas.template = atlas.template or infer_template(labels.grid) or _TEMPLATE
    return atlas


def _compute_median_norm(vectors: np.ndarray) -> float:
    return float(np.median(np.linalg.norm(vectors, axis=1)))


@fill_doc
def fetch_brainnetome(
    resolution: Literal[1, 2, 3] = 2,
    *,
    surface: bool = True,
    data_dir: str | os.PathLike[str] | None = None,
    mirrors: Sequence[str] | None = None,
) -> Atlas:
    """Return the Brainnetome Atlas with its volume and surface, downloaded once and checksummed.

    The atlas is for non-commercial use; its terms are printed with the first download.

    Parameters
    ----------
    resolution : {1, 2, 3}, default=2
        The voxel size in millimetres.
    surface : bool, default=True
        Whether to also fetch the labels for CIFTI files, and the mesh of `fetch_fs_lr` to draw them
        on. If that download fails, the atlas is returned without them, with a warning.
    data_dir : path-like, optional
        The cache is its ``brainnetome`` subdirectory. The default is nilearn's data directory.
    %(mirrors)s

    Returns
    -------
    Atlas
        The 246 regions, with the columns that `brainnetome` describes.

    Raises
    ------
    %(download_error)s

    References
    ----------
    %(fan)s

    Examples
    --------
    >>> import neuro
    >>> atlas = neuro.fetch_brainnetome(resolution=2)  # doctest: +SKIP
    """
    check_choice("resolution", resolution, _SHA256)
    default_mirrors = [url for url, resolutions in _MIRRORS.items() if resolution in resolutions]
    volume = fetch_file(
        f"brainnetome/BN_Atlas_246_{int(resolution)}mm.nii.gz",
        _SHA256[resolution],
        data_dir,
        default_mirrors if mirrors is None else mirrors,
        "Download it manually from https://atlas.brainnetome.org for neuro.brainnetome(volume).",
    )
    _print_terms_once(volume.parent)
    labels = None
    if surface:
        try:
            labels = fetch_file(
                f"brainnetome/{_SURFACE}",
                _SURFACE_SHA256,
                data_dir,
                _SURFACE_MIRRORS if mirrors is None else mirrors,
                "Pass your own copy to neuro.brainnetome(volume, surface).",
            )
            fetch_fs_lr(data_dir=data_dir, mirrors=mirrors)
        except OSError as error:  # volume analyses need neither file, and must work offline
            if mirrors is None or len(mirrors):  # an empty list disables downloads
                warn_caller(
                    f"{error} Pass surface=False if you need no CIFTI files or surface labels."
                )
    return brainnetome(volume, labels)


def _print_terms_once(directory: Path) -> None:
    if is_writable(directory) and not (directory / "TERMS.txt").exists():
        terms = (_DATA / "brainnetome_terms.txt").read_text(encoding="utf-8")
        print(terms, file=sys.stderr)
        (directory / "TERMS.txt").write_text(terms, encoding="utf-8")
