"""Conversion of atlases and geometry to and from the plain arrays of a saved map's archive."""

import json
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from nibabel.cifti2 import BrainModelAxis

from neuro._geometry.grid import Grid
from neuro._geometry.label_volume import SparseLabelVolume
from neuro._geometry.surface import SurfaceLabels

Arrays: TypeAlias = dict[str, np.ndarray]
Json: TypeAlias = dict[str, Any]


@dataclass(frozen=True, eq=False)
class AtlasState:
    """The attributes of an atlas that a saved map stores."""

    regions: pd.DataFrame
    name: str
    history: list[str]
    template: str | None = None
    parent_regions: pd.DataFrame | None = None
    label_volume: SparseLabelVolume | None = None
    surface: SurfaceLabels | None = None


def serialize_atlas(atlas: AtlasState) -> Arrays:
    surface, parent = atlas.surface, atlas.parent_regions
    fields = {
        "name": atlas.name,
        "history": atlas.history,
        "template": atlas.template,
        "regions": _serialize_table(atlas.regions),
        "whole": None if parent is None else _serialize_table(parent),
        "mesh": None if surface is None else surface.mesh,
    }
    arrays = {"atlas": np.frombuffer(json.dumps(fields, default=_encode_cell).encode(), np.uint8)}
    arrays |= serialize_label_volume(atlas.label_volume, "volume")
    if surface is not None:
        arrays |= {"left": surface.left.astype(np.int32), "right": surface.right.astype(np.int32)}
        arrays |= serialize_label_volume(surface.subcortical, "deep")
        arrays |= serialize_grayordinates(surface.axis, "labels")
    return arrays


def deserialize_atlas(arrays: Arrays) -> AtlasState:
    fields = json.loads(arrays["atlas"].tobytes())
    surface = None
    if fields["mesh"] is not None:
        surface = SurfaceLabels(
            fields["mesh"],
            arrays["left"].astype(np.intp),
            arrays["right"].astype(np.intp),
            deserialize_label_volume(arrays, "deep") if "deep" in arrays else None,
            deserialize_grayordinates(arrays, "labels") if "labels_structures" in arrays else None,
        )
    return AtlasState(
        _deserialize_table(fields["regions"]),
        fields["name"],
        fields["history"],
        fields["template"],
        None if fields["whole"] is None else _deserialize_table(fields["whole"]),
        deserialize_label_volume(arrays, "volume") if "volume" in arrays else None,
        surface,
    )


def _serialize_table(regions: pd.DataFrame) -> Json:
    columns = [column.tolist() for _, column in regions.items()]
    return {"ids": regions.index.tolist(), "titles": regions.columns.tolist(), "columns": columns}


def _deserialize_table(fields: Json) -> pd.DataFrame:
    table = pd.DataFrame(dict(enumerate(fields["columns"])), pd.Index(fields["ids"], name="id"))
    return table.set_axis(fields["titles"], axis=1)


def _encode_cell(cell: object) -> object:
    """Convert a cell of a user-defined column to a value that JSON can represent."""
    if isinstance(cell, np.generic):
        return cell.item()
    return None if cell is pd.NA else str(cell)


def serialize_label_volume(volume: SparseLabelVolume | None, key: str) -> Arrays:
    if volume is None:
        return {}
    labels = volume.to_label_array()
    return {
        key: labels.astype(np.min_scalar_type(labels.max())),
        f"{key}_affine": volume.grid.affine,
        f"{key}_code": np.array(volume.grid.code),
    }


def deserialize_label_volume(arrays: Arrays, key: str) -> SparseLabelVolume:
    grid = Grid(arrays[key].shape, arrays[f"{key}_affine"], int(arrays[f"{key}_code"]))
    return SparseLabelVolume.from_label_array(arrays[key], grid)


def serialize_grayordinates(axis: BrainModelAxis | None, key: str) -> Arrays:
    if axis is None:
        return {}
    # The structure names are run-length encoded.
    starts = np.flatnonzero(np.append(True, axis.name[1:] != axis.name[:-1]))
    structures = axis.name[starts]
    arrays = {
        f"{key}_structures": structures.astype(str),
        f"{key}_lengths": np.diff(starts, append=len(axis)),
        f"{key}_mesh_sizes": np.array([axis.nvertices.get(name, 0) for name in structures]),
        f"{key}_vertices": axis.vertex.astype(np.int32),
        f"{key}_voxels": axis.voxel.astype(np.int16),
    }
    if axis.volume_shape is not None:
        arrays |= {f"{key}_affine": axis.affine, f"{key}_shape": np.array(axis.volume_shape)}
    return arrays


def deserialize_grayordinates(arrays: Arrays, key: str) -> BrainModelAxis:
    structures = arrays[f"{key}_structures"].tolist()
    mesh_sizes = zip(structures, arrays[f"{key}_mesh_sizes"].tolist(), strict=True)
    shape = arrays.get(f"{key}_shape")
    return BrainModelAxis(
        np.repeat(structures, arrays[f"{key}_lengths"]),
        arrays[f"{key}_voxels"],
        arrays[f"{key}_vertices"],
        arrays.get(f"{key}_affine"),
        None if shape is None else tuple(shape.tolist()),
        {name: size for name, size in mesh_sizes if size},
    )
