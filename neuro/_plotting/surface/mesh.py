"""Triangle meshes, and vertex labels with smooth boundaries."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

NEXT_CORNER = [1, 2, 0]  # edge k of a face runs from corner k to corner NEXT_CORNER[k]
_MIN_RETAINED_FRACTION = 0.8  # a label that retains fewer of its vertices is not smoothed


@dataclass(frozen=True, eq=False)
class TriangleMesh:
    """Vertex coordinates in millimetres, of shape (vertices, 3), and faces, of shape (faces, 3)."""

    vertices: np.ndarray
    faces: np.ndarray

    @cached_property
    def edges(self) -> tuple[np.ndarray, np.ndarray]:
        """The start and end vertex of each edge of each face."""
        return self.faces.ravel(), self.faces[:, NEXT_CORNER].ravel()

    @cached_property
    def smoothing_matrix(self) -> sparse.csr_array:
        """The matrix that averages each vertex with its neighbours."""
        diagonal = np.arange(len(self.vertices))
        start, stop = self.edges
        indices = np.concatenate([start, stop, diagonal]), np.concatenate([stop, start, diagonal])
        adjacency = sparse.csr_array((np.ones(len(indices[0]), np.float32), indices))
        counts = np.diff(adjacency.indptr)
        adjacency.data[:] = np.repeat(1 / counts, counts)
        return adjacency

    @cached_property
    def _vector_areas(self) -> np.ndarray:
        first, second, third = (self.vertices[corner] for corner in self.faces.T)
        per_corner = np.cross(second - first, third - first) / 6  # a third of each face's area
        return np.column_stack(
            [
                np.bincount(self.edges[0], axis.repeat(3), len(self.vertices))
                for axis in per_corner.T
            ]
        )

    @cached_property
    def vertex_areas(self) -> np.ndarray:
        return np.linalg.norm(self._vector_areas, axis=1)

    @cached_property
    def normals(self) -> np.ndarray:
        """The outward unit normal of each vertex, for either winding order of the faces."""
        sign = np.sign(np.sum(self._vector_areas * (self.vertices - self.vertices.mean(0))))
        return sign * self._vector_areas / np.maximum(self.vertex_areas, 1e-12)[:, None]


@dataclass(frozen=True, eq=False)
class VertexLabels:
    """A label for each vertex, and the position of label boundaries within faces.

    ``memberships[f, i, j]``, of shape (faces, 3, 3), is the smoothed membership of corner i of face
    f in the label of corner j. Without it, a boundary crosses each edge at its midpoint.
    """

    labels: np.ndarray
    memberships: np.ndarray | None = None

    @classmethod
    def from_smoothing(cls, mesh: TriangleMesh, labels: np.ndarray, step_count: int) -> Self:
        """Smooth each label's indicator function, and put boundaries where two are equal."""
        if not step_count:
            return cls(labels)
        one_hot = count_label_votes(labels[:, None], np.ones(1), labels.max() + 1)
        smoothed = one_hot  # (vertices, labels)
        for _ in range(step_count):
            smoothed = mesh.smoothing_matrix @ smoothed
        retained_counts = np.bincount(labels, find_row_argmax(smoothed) == labels)
        retained_fractions = retained_counts / np.maximum(np.bincount(labels), 1)
        # Smoothing would erode a thin region, so its own vertices get extra weight.
        is_thin = (retained_fractions < _MIN_RETAINED_FRACTION)[labels]
        smoothed = sparse.csr_array(smoothed + 0.5 * one_hot.multiply(is_thin[:, None]))
        labels = np.where(is_thin, labels, find_row_argmax(smoothed))

        corner_labels = labels[mesh.faces]
        mixed = np.flatnonzero(np.ptp(corner_labels, axis=1))  # faces with more than one label
        memberships = np.zeros((len(corner_labels), 3, 3), np.float32)
        if len(mixed):
            rows, columns = mesh.faces[mixed].repeat(3), np.tile(corner_labels[mixed], 3).ravel()
            memberships[mixed] = np.asarray(smoothed[rows, columns]).reshape(-1, 3, 3)
        return cls(labels, memberships)

    def find_dominant_corners(self, faces: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the corner whose label applies at barycentric ``weights``, of shape (faces, 3)."""
        if self.memberships is not None:
            weights = np.einsum("pc,pcl->pl", weights, self.memberships[faces])
        return weights.argmax(axis=1)

    def compute_crossings(self, faces: np.ndarray) -> np.ndarray:
        """Return the fraction of each edge at which a boundary would cross it, as (faces, 3)."""
        if self.memberships is None:
            return np.full((len(faces), 3), 0.5)
        memberships, start, stop = self.memberships[faces], np.arange(3), NEXT_CORNER
        start_margin = np.maximum(memberships[:, start, start] - memberships[:, start, stop], 1e-6)
        stop_margin = np.maximum(memberships[:, stop, stop] - memberships[:, stop, start], 1e-6)
        return start_margin / (start_margin + stop_margin)


def count_label_votes(
    labels: np.ndarray, weights: np.ndarray, label_count: int
) -> sparse.csr_array:
    """Sum ``weights`` by label within each row of ``labels``, as a (rows, label_count) matrix."""
    rows = np.arange(len(labels)).repeat(labels.shape[1])
    data = np.broadcast_to(weights, labels.shape).ravel().astype(np.float32)
    votes = sparse.csr_array((data, (rows, labels.ravel())), shape=(len(labels), label_count))
    votes.eliminate_zeros()
    return votes


def find_row_argmax(votes: sparse.csr_array) -> np.ndarray:
    """Return the column of each row's maximum, or 0 for an empty row.

    SciPy's sparse ``argmax`` is not used because it loops over the rows.
    """
    counts = np.diff(votes.indptr)
    rows = np.arange(len(counts)).repeat(counts)
    maxima = np.zeros(len(counts), votes.dtype)
    np.maximum.at(maxima, rows, votes.data)
    is_maximum = votes.data == maxima[rows]
    columns = np.zeros(len(counts), np.intp)
    np.maximum.at(columns, rows[is_maximum], votes.indices[is_maximum].astype(np.intp))
    return columns
