"""The input of the viewer's script, checked without a browser."""

import numpy as np

import neuro
from neuro._report.viewer import create_viewer_data
from tests.neuro.helpers import decode_array


def test_viewer_data_starts_at_peak(sphere_atlas):
    brain = neuro.RegionSpace(sphere_atlas).map(-3 * (sphere_atlas.regions.index == 211))
    data = create_viewer_data(brain, None, None, {})
    position = np.add(data["origin"], np.multiply(data["start"], data["sizes"]))
    np.testing.assert_allclose(position, [-19, -2, -20], atol=2)
    (x, y, z), (width, depth, _) = data["start"], data["shape"]
    cell = decode_array(data["cells"], "<i4")[x + width * (y + depth * z)]
    assert decode_array(data["values"], "<f8")[cell] == -3
    assert data["names"][decode_array(data["regions"], "<i4")[cell] - 1].startswith("mAmyg_L (")
