import base64
import io
import itertools
import re
import zlib

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from matplotlib.path import Path
from matplotlib.text import Text
from matplotlib.transforms import Affine2D
from nibabel.affines import apply_affine

import neuro

AMYGDALA_L, FUSIFORM_R = 211, 106
ORDERS = ["tril", "triu", "matrix"]
KINDS = ["volume", "glass", "surface", "connectome", "circle", "blocks"]
PLOTS = [getattr(neuro, f"plot_{kind}") for kind in KINDS]


def make_image(data, affine=None):
    data = np.asarray(data)
    return nib.Nifti1Image(data, np.eye(4) if affine is None else affine, dtype=data.dtype)


def make_line_image(values, dtype=np.int16):
    """Return an image of voxels in a row, at x = 0, 1, 2, ... mm."""
    return make_image(np.array(values, dtype).reshape(-1, 1, 1))


def make_label_table(names, ids=None, **columns):
    return pd.DataFrame({"id": ids or range(1, len(names) + 1), "name": list(names), **columns})


def flip_image(volume):
    """Return the same image in world space, stored with its first axis reversed."""
    return volume.as_reoriented([[0, -1], [1, 1], [2, 1]])


def get_voxel_coordinates(volume, selected=None):
    """Return the sorted coordinates (mm) of the non-zero, or selected, voxels."""
    voxels = np.argwhere(np.asarray(volume.dataobj) if selected is None else selected)
    return np.unique(apply_affine(volume.affine, voxels), axis=0)


def make_single_edge_map(space, first=AMYGDALA_L, second=FUSIFORM_R, value=1.0):
    """Return a map with one edge, laid out by NumPy and not by the space."""
    n = len(space.atlas)
    i, j = space.atlas.regions.index.get_indexer([first, second])
    matrix = np.zeros((n, n))
    matrix[i, j] = matrix[j, i] = value
    layout = {"tril": np.tril_indices(n, -1), "triu": np.triu_indices(n, 1), "matrix": ...}
    return space.map(matrix[layout[space.order]])


def make_noise(space, seed=0):
    return np.random.default_rng(seed).normal(size=space.shape)


def get_views(figure, panel=0):
    """Return the named axes of one of a figure's panels."""
    return {axes.get_label(): axes for axes in figure.axes[panel].child_axes}


def get_colorbars(figure):
    colorbars = (get_views(figure, panel).get("colour bar") for panel in range(len(figure.axes)))
    return [bar for bar in colorbars if bar is not None]


def render_pixels(figure):
    figure.canvas.draw()
    return np.array(figure.canvas.buffer_rgba())[..., :3].astype(int)


def has_hue(raster):
    red, green, blue = (raster[..., channel] for channel in range(3))
    return (red != green) | (green != blue)


def get_colored_coordinates(axes):
    """Return the coordinates (mm) of the pixels of a surface view that are not grey."""
    raster = get_map_artist(axes)
    return get_pixel_coordinates(has_hue(np.asarray(raster.get_array())), raster.get_extent())


def get_pixel_coordinates(selected, extent):
    left, right, bottom, top = extent
    steps = np.array([right - left, top - bottom]) / selected.T.shape
    rows, columns = np.divmod(np.flatnonzero(selected), selected.shape[1])
    return np.array([left, bottom]) + (np.column_stack([columns, rows]) + 0.5) * steps


def decode_array(text, dtype):
    """Return an array of a viewer's data."""
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), dtype)


def read_report_table(page, name):
    """Return the table behind a report's download link."""
    (encoded,) = re.findall(rf'download="{name}.tsv" href="[^,]*,([^"]*)"', page)
    return pd.read_csv(io.BytesIO(base64.b64decode(encoded)), sep="\t")


def get_figure_text(figure):
    return " ".join(text.get_text() for text in get_drawn_texts(figure))


def find_artist(axes, gid):
    (artist,) = [child for child in axes.get_children() if child.get_gid() == gid]
    return artist


def get_map_artist(axes):
    return find_artist(axes, "map")


def get_unmasked_coordinates(axes):
    """Return the coordinates (mm) of the pixels that have a nonzero value."""
    raster = get_map_artist(axes)
    return get_pixel_coordinates(raster.get_array().filled(0) != 0, raster.get_extent())


def get_drawn_texts(figure):
    """Return the texts that are visible when the figure is drawn."""
    visible, draw = {}, Text.draw

    def record_and_draw(text, renderer):
        if text.get_visible() and text.get_text():
            visible[id(text)] = text
        draw(text, renderer)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Text, "draw", record_and_draw)
        figure.canvas.draw()
    return list(visible.values())


def get_text_outline(text):
    """Return the rotated bounding rectangle of a text."""
    angle, center = text.get_rotation(), text.get_window_extent().get_points().mean(0)
    text.set_rotation(0)
    size = text.get_window_extent().size - 1
    text.set_rotation(angle)
    transform = Affine2D().translate(-0.5, -0.5).scale(*size).rotate_deg(angle).translate(*center)
    return Path.unit_rectangle().transformed(transform)


def assert_legible(figure):
    outlines = [(text.get_text(), get_text_outline(text)) for text in get_drawn_texts(figure)]
    for name, path in outlines:
        assert all(figure.bbox.padded(2).contains(*corner) for corner in path.vertices), name
    for (first, a), (second, b) in itertools.combinations(outlines, 2):
        assert not a.intersects_path(b), (first, second)


def make_symmetric_matrix(n, seed=0):
    matrix = np.random.default_rng(seed).normal(size=(n, n))
    return matrix + matrix.T


def make_level_table(level, importance, **columns):
    """Return a table like those of ``test.levels``, given each group's importance by name."""
    values = pd.Series(importance, dtype=float).rename_axis(level)
    table = pd.DataFrame({"n_features": 1, "importance": values, "effect": values / 10})
    return table.assign(statistic=2 * values, p_value=0.001, p_fdr=0.005, p_fwe=0.01).assign(
        **{name: pd.Series(list(cells), values.index) for name, cells in columns.items()}
    )
