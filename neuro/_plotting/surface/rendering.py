"""A software rasterizer for labelled meshes. Matplotlib would need one path per triangle."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from neuro._plotting.surface.mesh import NEXT_CORNER, TriangleMesh, VertexLabels

SHADE_COUNT = 64
_PADDING = 3  # pixels
_DEPTH_TOLERANCE_MM = 5  # a face this far behind the depth buffer is occluded


class RenderedView:
    """An orthographic view of a labelled mesh. It does not depend on a map's values.

    Parameters
    ----------
    camera : ndarray of shape (3, 3)
        The rows are the directions to the right, up, and towards the viewer.
    shading : ndarray of shape (vertices,)
        The darkness of each vertex, from 0 to 1.
    pixel_size : float
        In millimetres.

    Attributes
    ----------
    labels : ndarray of shape (rows, columns)
        The cell label of each pixel: -1 outside the mesh, and 0 for an unlabelled part of it.
    shades : ndarray of shape (rows, columns)
        The darkness of each pixel, from 0 to ``SHADE_COUNT - 1``.
    bounds : ndarray of shape (2, 2)
        The x and y ranges of the image, in millimetres.
    """

    def __init__(
        self,
        mesh: TriangleMesh,
        vertex_labels: VertexLabels,
        camera: np.ndarray,
        shading: np.ndarray,
        pixel_size: float,
    ) -> None:
        self._mesh, self._vertex_labels = mesh, vertex_labels
        projected = mesh.vertices @ camera.T
        self._points = projected[:, :2]
        origin = self._points.min(0) - _PADDING * pixel_size
        size = np.ceil(np.ptp(self._points, axis=0) / pixel_size).astype(int) + 2 * _PADDING
        width, height = size
        self.bounds = np.column_stack([origin, origin + pixel_size * size])

        # Cull the back faces, and sort the rest from far to near (the painter's algorithm).
        face_z = projected[:, 2][mesh.faces].mean(1)
        is_back_face = (mesh.normals @ camera[2] < -0.1)[mesh.faces].all(1)
        front_faces = np.flatnonzero(~is_back_face)
        front_faces = front_faces[np.argsort(face_z[front_faces])]
        triangles = ((self._points - origin) / pixel_size)[mesh.faces[front_faces]]
        fragments = rasterize_triangles(triangles, (height, width))
        faces = front_faces[fragments.faces]  # (covered pixels,)

        corner_labels = vertex_labels.labels[mesh.faces]
        labels = corner_labels[:, 0][faces]
        mixed = np.flatnonzero(np.ptp(corner_labels, axis=1).astype(bool)[faces])
        corners = vertex_labels.find_dominant_corners(faces[mixed], fragments.weights[mixed])
        labels[mixed] = corner_labels[faces[mixed], corners]
        corner_shades = (shading * (SHADE_COUNT - 1)).astype(np.float32)[mesh.faces]
        shades = np.einsum("pc,pc->p", fragments.weights, corner_shades.take(faces, axis=0))

        def fill_image(values: np.ndarray, background: float, dtype: type) -> np.ndarray:
            image: np.ndarray = np.full(height * width, background, dtype)
            image[fragments.pixels] = values
            return image.reshape(height, width)

        self.labels = fill_image(labels, -1, np.int32)
        self.shades = fill_image(np.clip(shades + 0.5, 0, SHADE_COUNT - 1), 0, np.uint8)
        columns, rows = triangles.mean(1).astype(int).T
        nearest_z = fill_image(face_z[faces], -np.inf, np.float32)[rows, columns]
        self._visible_faces = front_faces[face_z[front_faces] > nearest_z - _DEPTH_TOLERANCE_MM]

    @cached_property
    def visible_labels(self) -> np.ndarray:
        return np.flatnonzero(np.bincount(self.labels.ravel() + 1)[1:])

    @cached_property
    def silhouette(self) -> list[np.ndarray]:
        from contourpy import contour_generator  # a dependency of matplotlib

        coverage = ndimage.uniform_filter((self.labels >= 0).astype(np.float32), 3)
        pixel_size = np.ptp(self.bounds[0]) / coverage.shape[1]
        lines = contour_generator(z=coverage, line_type="Separate").lines(0.5)
        return [self.bounds[:, 0] + (np.asarray(line) + 0.5) * pixel_size for line in lines]

    def compute_boundaries(self, groups: np.ndarray) -> np.ndarray:
        """Return the (n, 2, 2) segments that separate cells with different ``groups[label]``."""
        labels = self._vertex_labels.labels[self._mesh.faces[self._visible_faces]]
        is_crossed = groups[labels] != groups[labels[:, NEXT_CORNER]]  # (faces, 3), by edge
        selected = is_crossed.any(1)
        faces = self._visible_faces[selected]
        labels, is_crossed = labels[selected], is_crossed[selected]
        corners = self._points[self._mesh.faces[faces]]
        fractions = self._vertex_labels.compute_crossings(faces)[..., None]
        crossings = corners + fractions * (corners[:, NEXT_CORNER] - corners)
        # Two or three label boundaries enter a face, and meet at the mean of their crossings.
        has_boundary = (labels != labels[:, NEXT_CORNER])[..., None]
        junctions = (crossings * has_boundary).sum(1) / has_boundary.sum(1)
        return np.stack([crossings[is_crossed], junctions[np.nonzero(is_crossed)[0]]], axis=1)


class Fragments(NamedTuple):
    """The flat index, face and barycentric coordinates of each covered pixel of an image."""

    pixels: np.ndarray
    faces: np.ndarray
    weights: np.ndarray  # (pixels, 3)


def rasterize_triangles(triangles: np.ndarray, shape: tuple[int, int]) -> Fragments:
    """Scan-convert (faces, 3, 2) ``triangles``, in pixels. Later ones cover earlier ones."""
    height, width = shape
    # The small offsets keep the vertices of a regular grid from lying exactly on pixel centres.
    x, y = np.ascontiguousarray((triangles - [0.5 + 1e-4, 0.5 + 3e-4]).T)
    span_faces, rows = _expand_ranges(np.ceil(y.min(0)), np.ceil(y.max(0)))  # one span per row
    lefts, rights = np.full(len(rows), np.inf), np.full(len(rows), -np.inf)
    for start, stop in enumerate(NEXT_CORNER):
        x0, x1, y0, y1 = (values[span_faces] for values in (x[start], x[stop], y[start], y[stop]))
        crosses = (y0 <= rows) != (y1 <= rows)
        crossing_x = x0 + (x1 - x0) * (rows - y0) / np.where(crosses, y1 - y0, 1)
        lefts = np.where(crosses, np.minimum(lefts, crossing_x), lefts)
        rights = np.where(crosses, np.maximum(rights, crossing_x), rights)
    lefts, rights = np.ceil(np.minimum(lefts, width)), np.ceil(np.maximum(rights, 0))
    spans, columns = _expand_ranges(lefts, rights)

    top_faces = np.full(height * width, -1)
    np.maximum.at(top_faces, rows[spans] * width + columns, span_faces[spans])
    pixels = np.flatnonzero(top_faces >= 0)
    faces = top_faces[pixels]
    return Fragments(pixels, faces, _compute_barycentric(x, y, faces, *np.divmod(pixels, width)))


def _expand_ranges(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the range index and the value of every integer in the ranges [starts, stops)."""
    lengths = np.maximum(stops - starts, 0).astype(np.intp)
    range_indices = np.arange(len(lengths)).repeat(lengths)
    offsets = starts.astype(np.intp) - (np.cumsum(lengths) - lengths)
    return range_indices, np.arange(len(range_indices)) + offsets.repeat(lengths)


def _compute_barycentric(
    x: np.ndarray, y: np.ndarray, faces: np.ndarray, rows: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    """Return (pixels, 3) barycentric coordinates. ``x`` and ``y`` have shape (3, all faces)."""
    dx, dy = x[1:] - x[0], y[1:] - y[0]
    determinants = dx[0] * dy[1] - dx[1] * dy[0]
    determinants[determinants == 0] = 1
    dx, dy = dx / determinants, dy / determinants
    offset_x, offset_y = columns - x[0][faces], rows - y[0][faces]
    weights = np.empty((len(faces), 3), np.float32)
    weights[:, 1] = offset_x * dy[1][faces] - offset_y * dx[1][faces]
    weights[:, 2] = offset_y * dx[0][faces] - offset_x * dy[0][faces]
    weights[:, 0] = 1 - weights[:, 1] - weights[:, 2]
    return weights
