"""The parts of docstrings that several public objects share."""

import re
from textwrap import indent
from typing import TypeVar

T = TypeVar("T")

_ENTRIES = {
    "brain": """
brain : BrainMap
    The map, from `space.map`.""",
    "part": """
part : {"abs", "signed", "positive", "negative"}, optional
    The part of each value to use; the last two set the other sign to 0. The default is
    ``"abs"`` where values are averaged, and otherwise ``"signed"``.""",
    "figure_part": """
part : {"abs", "signed", "positive", "negative"}, optional
    The part of each value to draw; the last two set the other sign to 0. The default is
    ``"signed"``, but ``"abs"`` where a map with no `brain.direction` is averaged.""",
    "by": """
by : str or list of str, optional
    A column of `atlas.regions`, several such as ``["lobe", "hemisphere"]``, or
    ``"region"``. The default is the atlas's gyri, networks or lobes, or else its regions.""",
    "bg_img": """
bg_img : path-like or image, optional
    The anatomical background. The default is the MNI template, or the mask for native-space
    data.""",
    "significant": """
significant : PermutationResult, DataFrame or array-like of bool, optional
    A test or one of its ``levels``, of which those with a family-wise p of 0.05 or less are
    marked; or a mask over the map's features.""",
    "options": """
**options : dict
    The keyword arguments that every figure accepts:

    title : str, optional
        The title above the panel.
    label : str, optional
        The label of the colour bar; by default the map's quantity.
    axes : matplotlib.axes.Axes, optional
        The axes to draw into.
    figure : matplotlib.figure.Figure or SubFigure, optional
        The figure to draw into.
    cmap : str or Colormap, optional
        The colour map.
    vmin, vmax : float, optional
        The limits of the colour scale. A signed scale runs from ``-vmax`` to ``vmax``.
    threshold : float, optional
        Hide zeros and smaller absolute values.
    significant : PermutationResult, DataFrame or array-like of bool, optional
        A test or one of its ``levels``, of which those with a family-wise p of 0.05 or less
        are marked; or a mask over the map's features.
    significant_only : bool, default=False
        Whether to hide the rest, instead of marking what is significant.
    fontsize : float, optional
        In points. The default is 7, or down to 5 in a narrow panel.""",
    "figure": """
matplotlib.figure.Figure
    A new `PrintFigure` for one journal column, or the figure of `axes` or `figure`.""",
    "space": """
space : EdgeSpace, RegionSpace, VoxelSpace or GrayordinateSpace, optional
    The space of the features, if `maps` is a study or a comparison.""",
    "space_attributes": """
atlas : Atlas
    The atlas that was passed, or None.
shape : tuple of int
    The shape of one scan's features.""",
    "mirrors": """
mirrors : list of str, optional
    URLs of directories that contain the files, tried in order instead of the built-in ones.
    An empty list disables downloads.""",
    "download_error": """
OSError
    If a required file is not in the cache, and no mirror supplies it with the right
    checksum.""",
    "fan": """
Fan et al. (2016). The Human Brainnetome Atlas: a new brain atlas based on connectional
architecture. https://doi.org/10.1093/cercor/bhw157""",
    "region_example": """
>>> import numpy as np
>>> import neuro
>>> brain = neuro.RegionSpace(neuro.brainnetome().with_spheres()).map(np.arange(246))""",
    "edge_example": """
>>> import neuro
>>> scans = neuro.simulate_connectomes(neuro.brainnetome().subset(range(1, 41)), n_scans=2)
>>> brain = scans.space.map(scans.truth)""",
}


def fill_doc(documented: T) -> T:
    """Replace each line ``%(key)s`` of a docstring with that entry, at the line's indentation."""
    if documented.__doc__:  # None under python -OO
        documented.__doc__ = re.sub(
            r"\n( *)%\((\w+)\)s", lambda m: indent(_ENTRIES[m[2]], m[1]), documented.__doc__
        )
    return documented
