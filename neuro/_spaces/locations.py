"""Tables that locate features and regions, by their names and coordinates."""

import numpy as np
import pandas as pd

from neuro._atlas.regions import XYZ, get_full_names
from neuro._geometry.hemispheres import UNASSIGNED
from neuro._io.surfaces import has_mesh, load_mesh
from neuro._spaces.base import BaseSpace


def locate_features(space: BaseSpace, indices: np.ndarray) -> pd.DataFrame:
    """Return one row for each of the ``indices`` into a map's values."""
    if space.edge_list is not None:
        return locate_edges(space, indices, details=True)
    if not space.is_dense:
        return locate_regions(space, space.get_feature_regions()[indices])
    if space.has_volume():
        cells = space.get_cell_volume()
        table = pd.DataFrame(cells.grid.get_coordinates(cells.voxels[indices]), columns=XYZ)
    else:
        table = _locate_grayordinates(space, indices)
    return add_region_names(space, table.set_axis(pd.Index(indices, name="feature")), indices)


def locate_regions(space: BaseSpace, indices: np.ndarray | slice = slice(None)) -> pd.DataFrame:
    """Return the names and the centroid of the regions at ``indices``, by label id."""
    regions = space.get_atlas().regions
    table = regions[["name"]]
    if (full_names := get_full_names(regions)) is not None:
        table = table.assign(full_name=full_names)
    return table.join(regions[XYZ]).iloc[indices]


def locate_edges(space: BaseSpace, indices: np.ndarray, details: bool) -> pd.DataFrame:
    """Return the ids and names of both endpoints, and with ``details`` all of their columns."""
    edges, regions = space.get_edge_list("edges"), locate_regions(space)
    endpoints = {"source": edges.source[indices], "target": edges.target[indices]}
    columns: dict[str, object] = {end: regions.index[rows] for end, rows in endpoints.items()}
    for end, rows in endpoints.items():
        keys = regions.columns if details else ["name"]
        columns |= {f"{end}_{key}": regions[key].array.take(rows) for key in keys}
    # Index levels with the names of columns would be ambiguous to pandas.
    index = pd.MultiIndex(
        [regions.index] * 2,
        list(endpoints.values()),
        names=["source_id", "target_id"],
        verify_integrity=False,
    )
    return pd.DataFrame(columns, index=index)


def add_region_names(space: BaseSpace, table: pd.DataFrame, cells: np.ndarray) -> pd.DataFrame:
    """Add the id and the names of the region of each row's cell, if the space has an atlas."""
    if space.atlas is None:
        return table
    regions, indices = space.atlas.regions, space.get_cell_regions()[cells]
    ids = pd.array(regions.index[indices], "Int64")
    ids[indices < 0] = pd.NA
    table = table.assign(id=ids)
    for column, names in (("name", regions["name"]), ("full_name", get_full_names(regions))):
        if names is not None:
            table[column] = np.append(names.to_numpy(), UNASSIGNED)[indices]
    return table


def _locate_grayordinates(space: BaseSpace, indices: np.ndarray) -> pd.DataFrame:
    """Place vertices on the midthickness surface, or at NaN if the mesh is not available."""
    axis, surface = space.get_cell_grayordinates()[0], space.get_cell_surface()
    points = np.full((len(axis), 3), np.nan)
    if surface is not None and surface.subcortical is not None:
        volume = surface.subcortical
        points[volume.region_indices] = volume.grid.get_coordinates(volume.voxels)
    if surface is not None and has_mesh(surface.mesh):
        mesh = load_mesh(surface.mesh)
        for cells, hemisphere in ((surface.left, mesh.left), (surface.right, mesh.right)):
            points[cells[cells >= 0]] = hemisphere.anatomical[cells >= 0]
    codes, names = pd.factorize(axis.name[indices])
    structures = np.array([name.removeprefix("CIFTI_STRUCTURE_").lower() for name in names], object)
    vertices = pd.array(axis.vertex[indices], "Int64")
    vertices[axis.vertex[indices] < 0] = pd.NA
    coordinates = dict(zip(XYZ, points[indices].T, strict=True))
    return pd.DataFrame({"structure": structures[codes], "vertex": vertices, **coordinates})
