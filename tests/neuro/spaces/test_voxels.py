import numpy as np
import pytest
from nilearn.masking import apply_mask, unmask

from neuro import Atlas, VoxelSpace
from tests.neuro.helpers import flip_image, make_image, make_label_table, make_line_image


def test_map_uses_nilearn_voxel_order():
    rng = np.random.default_rng(0)
    mask = flip_image(make_image((rng.random((4, 5, 6)) < 0.5).astype(np.uint8)))
    volume = make_image(rng.normal(size=mask.shape).astype(np.float32), mask.affine)
    features, space = apply_mask(volume, mask), VoxelSpace(mask)
    for argument in (features, volume.get_fdata()[None, None], volume, flip_image(volume)):
        result = space.map(argument).to_nifti()
        np.testing.assert_array_equal(result.get_fdata(), unmask(features, mask).get_fdata())
        np.testing.assert_array_equal(result.affine, mask.affine)
    with pytest.raises(ValueError, match="flattened or transposed"):
        space.map(volume.get_fdata().T)


@pytest.mark.parametrize(("values", "message"), [([0, 0], "empty"), ([0.2, 0.9], "binary")])
def test_voxel_space_rejects_invalid_mask(values, message):
    with pytest.raises(ValueError, match=message):
        VoxelSpace(make_line_image(values, float))


def test_regions_excludes_unlabeled_voxels():
    atlas = Atlas.from_files(flip_image(make_line_image([1, 0, 2, 2, 3])), make_label_table("ABC"))
    space = VoxelSpace(make_line_image([1, 1, 1, 1, 0]), atlas)
    assert space.feature_mask(np.ones((2, 4)), "region").tolist() == [0, 2, 1, 1]
    assert space.feature_mask(np.ones((2, 5, 1, 1)), "region").ravel().tolist() == [0, 2, 1, 1, 3]
    regions = space.map([1, 100, -2, 4]).regions()
    np.testing.assert_array_equal(regions["importance"], [1, 3, np.nan])
    assert regions["n_features"].tolist() == [1, 2, 0]
