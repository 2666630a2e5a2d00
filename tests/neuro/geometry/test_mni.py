import nibabel as nib
import numpy as np
import pytest

import neuro
from tests.neuro.helpers import flip_image, make_image


def make_sphere_mask(shape, size, origin, code):
    """Return a mask that lies well within the MNI brain."""
    affine = nib.affines.from_matvec(np.eye(3) * size, origin)
    points = nib.affines.apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1))
    mask = make_image(
        (np.linalg.norm(points - [0, -20, 15], axis=-1) < 45).astype(np.uint8), affine
    )
    mask.set_sform(affine, code)
    return mask


@pytest.mark.parametrize(
    ("shape", "size", "origin", "code", "in_mni"),
    [
        ((64, 64, 40), 3, (-96, -111, -42), "scanner", False),
        ((80, 80, 60), 3, (-120, -138, -72), "scanner", False),
        ((64, 64, 40), 3, (-94.3, -110.2, -41.6), "aligned", False),
        ((61, 73, 61), 3, (-90, -126, -72), "talairach", False),
        ((64, 64, 40), 3, (-94.3, -110.2, -41.6), "mni", True),
        ((61, 73, 61), 3, (-90, -126, -72), "scanner", True),
        ((53, 63, 52), 3, (-78, -112, -70), "aligned", True),
        ((49, 58, 49), 4, (-96.5, -132.5, -78.5), "scanner", True),
        ((50, 50, 50), 2, (-50, -70, -34), "aligned", True),  # cropped from the 2 mm template
    ],
)
def test_is_in_mni_needs_grid_or_code(shape, size, origin, code, in_mni):
    mask = make_sphere_mask(shape, size, origin, code)
    for stored in (mask, flip_image(mask)):
        stored.set_sform(stored.affine, code)
        assert neuro.VoxelSpace(stored).is_in_mni() == in_mni
    atlas = neuro.Atlas.from_files(mask)
    cropped = mask.slicer[5:, 5:, 5:]
    for derived in (atlas.with_spheres(), atlas.resample_to(cropped)):
        assert neuro.RegionSpace(derived).is_in_mni() == in_mni
    if not in_mni:
        with pytest.raises(ValueError, match="code='mni'"):
            neuro.plot_glass(neuro.RegionSpace(atlas).map([1]))
