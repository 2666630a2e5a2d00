"""Map importance values to the brain: atlases, spaces, maps, tables, files and figures."""

from importlib import import_module
from typing import TYPE_CHECKING

from neuro._atlas.atlas import Atlas
from neuro._atlas.brainnetome import brainnetome, fetch_brainnetome
from neuro._io.surfaces import fetch_fs_lr
from neuro._report.findings import make_findings_table
from neuro._simulate import Simulation, simulate_connectomes
from neuro._spaces.brain_map import BrainMap
from neuro._spaces.edges import EdgeSpace
from neuro._spaces.grayordinates import GrayordinateSpace
from neuro._spaces.loading import load
from neuro._spaces.regions import RegionSpace
from neuro._spaces.voxels import VoxelSpace

if TYPE_CHECKING:
    from neuro._plotting.blocks import plot_blocks
    from neuro._plotting.edges.circle import plot_circle
    from neuro._plotting.edges.connectome import plot_connectome
    from neuro._plotting.layout.figure import PrintFigure
    from neuro._plotting.maps import plot_maps
    from neuro._plotting.surface.figure import plot_surface
    from neuro._plotting.volume import plot_glass, plot_volume
    from neuro._report.report import report
    from neuro._report.viewer import Viewer, view

_LAZY_IMPORTS = {  # these need matplotlib, which is slow to import
    "PrintFigure": "_plotting.layout.figure",
    "Viewer": "_report.viewer",
    "plot_blocks": "_plotting.blocks",
    "plot_circle": "_plotting.edges.circle",
    "plot_connectome": "_plotting.edges.connectome",
    "plot_glass": "_plotting.volume",
    "plot_maps": "_plotting.maps",
    "plot_surface": "_plotting.surface.figure",
    "plot_volume": "_plotting.volume",
    "report": "_report.report",
    "view": "_report.viewer",
}

__all__ = [
    "Atlas",
    "BrainMap",
    "EdgeSpace",
    "GrayordinateSpace",
    "PrintFigure",
    "RegionSpace",
    "Simulation",
    "Viewer",
    "VoxelSpace",
    "brainnetome",
    "fetch_brainnetome",
    "fetch_fs_lr",
    "load",
    "make_findings_table",
    "plot_blocks",
    "plot_circle",
    "plot_connectome",
    "plot_glass",
    "plot_maps",
    "plot_surface",
    "plot_volume",
    "report",
    "simulate_connectomes",
    "view",
]


def __getattr__(name: str) -> object:
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = import_module(f"{__name__}.{_LAZY_IMPORTS[name]}")
    return getattr(module, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
