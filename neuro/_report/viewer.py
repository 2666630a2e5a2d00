"""An interactive viewer of three slices."""

import html
import os
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np
import pandas as pd

from neuro._atlas.regions import get_full_names
from neuro._docstrings import fill_doc
from neuro._geometry.grid import CanonicalVolume, Grid, resample_volume
from neuro._io.images import ImageLike
from neuro._io.saved_map import write_text_atomically
from neuro._plotting.layout.figure import PlotOptions, create_scale
from neuro._plotting.map_data import VolumeData
from neuro._report.pages import encode_base64, render_template
from neuro._spaces.aggregation import Part
from neuro._spaces.brain_map import BrainMap

_FRAME_WIDTH, _MAX_SLICE_HEIGHT, _CONTROLS_HEIGHT = 760, 340, 190  # in pixels


@fill_doc
@dataclass(frozen=True, repr=False)
class Viewer:
    """The result of `view`: a self-contained page that a notebook displays inline.

    Attributes
    ----------
    html : str
        The whole page.
    height : int
        The height of its frame in a notebook, in pixels.

    Examples
    --------
    %(region_example)s
    >>> "Importance" in neuro.view(brain).html
    True
    """

    html: str
    height: int = 430

    def __repr__(self) -> str:
        return "<Viewer: show it in a notebook, or call save_as_html(path)>"

    def _repr_html_(self) -> str:
        style = f"width: 100%; max-width: {_FRAME_WIDTH}px; height: {self.height}px; border: 0"
        return (
            f'<iframe title="Brain map" style="{style}" srcdoc="{html.escape(self.html)}"></iframe>'
        )

    def save_as_html(self, path: str | os.PathLike[str]) -> Path:
        """Write the page to a self-contained file.

        Parameters
        ----------
        path : path-like
            The file to write or replace.

        Returns
        -------
        pathlib.Path
            The path of the file.
        """
        return write_text_atomically(self.html, path)


@fill_doc
def view(
    brain: BrainMap,
    *,
    part: Part | None = None,
    bg_img: ImageLike | None = None,
    title: str | None = None,
    threshold: float | None = None,
    vmin: float | None = None,
    vmax: float | None = None,
    significant: object = None,
) -> Viewer:
    """Show three slices and a threshold slider, with the region and value under the pointer.

    Parameters
    ----------
    %(brain)s
    %(figure_part)s
    %(bg_img)s
    title : str, optional
        The title of the page.
    threshold : float, optional
        The initial threshold, which hides zeros and smaller absolute values.
    vmin : float, optional
        The lower limit of the colour scale. A signed scale runs from ``-vmax`` to ``vmax``.
    vmax : float, optional
        The upper limit of the colour scale.
    %(significant)s

    Returns
    -------
    Viewer
        An interactive page, which opens on the map's peak.

    Examples
    --------
    %(region_example)s
    >>> neuro.view(brain)
    <Viewer: show it in a notebook, or call save_as_html(path)>
    """
    options: PlotOptions = {"threshold": threshold, "vmin": vmin, "vmax": vmax}
    data = create_viewer_data(brain, part, bg_img, options | {"significant": significant})
    slice_height = min(_FRAME_WIDTH / cast(float, data["aspect"]), _MAX_SLICE_HEIGHT)
    return Viewer(
        render_template("view.html", title=title, viewer=data),
        round(slice_height + _CONTROLS_HEIGHT),
    )


def create_viewer_data(
    brain: BrainMap, part: Part | None, bg_img: ImageLike | None, options: PlotOptions
) -> dict[str, object]:
    """Return the input of ``viewer.js``: volumes on one RAS grid, values, names and colours."""
    volume = VolumeData(brain, part, options.get("significant"))
    anatomy = volume.load_background(bg_img)
    grid = _extend_grid(volume.labels, anatomy)
    cells = resample_volume(volume.labels.data, volume.labels.grid, grid)
    scale = create_scale(volume.color_data, options)
    atlas = brain.space.atlas
    sizes = grid.affine.diagonal()[:3]
    # An image of one slice has only one view.
    views = [axis for axis in range(3) if grid.shape[axis] == 1] or [0, 1, 2]
    spans = np.array([np.delete(sizes * grid.shape, axis) for axis in views])
    return {
        "views": views,
        "aspect": float(spans[:, 0].sum() / spans[:, 1].max()),
        "shape": grid.shape,
        "origin": grid.affine[:3, 3].tolist(),
        "sizes": sizes.tolist(),
        "start": _find_peak_voxel(cells, volume.values),
        "cells": _encode_array(cells, "<i4"),
        "anatomy": _encode_array(resample_volume(anatomy.data, anatomy.grid, grid) * 255, "u1"),
        "values": _encode_array(volume.values, "<f8"),
        "regions": _encode_array(volume.regions, "<i4"),
        "names": [] if atlas is None else _format_region_names(atlas.regions),
        "significant": _encode_array(volume.significant, "u1"),
        "threshold": float(scale.threshold),
        "hidesZero": bool(scale.hides_zero),
        "colours": scale.cmap(np.linspace(0, 1, 256), bytes=True)[:, :3].tolist(),
        "low": float(scale.vmin),
        "high": float(scale.vmax),
        "caption": volume.color_data.caption + ": nothing to draw" * (not volume.values.any()),
        "notes": volume.notes,
    }


def _format_region_names(regions: pd.DataFrame) -> list[str]:
    full_names = get_full_names(regions)
    if full_names is None:
        return regions["name"].tolist()
    return [
        f"{name} ({full_name})" for name, full_name in zip(regions["name"], full_names, strict=True)
    ]


def _extend_grid(cells: CanonicalVolume, anatomy: CanonicalVolume) -> Grid:
    """Extend the map's grid by whole voxels until it covers the anatomy."""
    sizes = cells.grid.affine.diagonal()[:3]
    overhang = (anatomy.get_bounds() - cells.get_bounds()) * [-1, 1]
    margins = np.maximum(np.rint(overhang / sizes[:, None]), 0).astype(int)
    affine = cells.grid.affine.copy()
    affine[:3, 3] -= margins[:, 0] * sizes
    shape = cells.grid.shape + margins.sum(1)
    return Grid(tuple(shape.tolist()), affine, cells.grid.code)


def _find_peak_voxel(cells: np.ndarray, values: np.ndarray) -> list[int]:
    """Return the voxel nearest the centroid of the strongest cell, or the volume's centre."""
    is_present = np.bincount(cells.ravel(), minlength=len(values)) > 0
    magnitudes = np.abs(values) * is_present
    if not magnitudes.any():
        return [length // 2 for length in cells.shape]
    voxels = np.argwhere(cells == magnitudes.argmax())
    distances = np.linalg.norm(voxels - voxels.mean(0), axis=1)
    return voxels[distances.argmin()].tolist()


def _encode_array(array: np.ndarray, dtype: str) -> str:
    raw = array.astype(dtype).tobytes(order="F")
    return encode_base64(zlib.compress(raw, 3))
