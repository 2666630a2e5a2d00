"""Slices and glass brain projections."""

import nibabel as nib
import numpy as np
import pytest

import neuro
from tests.neuro.helpers import (
    get_map_artist,
    get_unmasked_coordinates,
    get_views,
    make_image,
)

LEFT_FRONTAL_POLE, RIGHT_OCCIPITAL_POLE = 27, 204


def make_single_region_map(atlas, label, value=1.0):
    return neuro.RegionSpace(atlas).map(value * (atlas.regions.index == label))


def find_nearest_letter(axes, position):
    """Return the orientation label nearest to ``position``, which is in millimetres."""
    x = axes.transLimits.transform(position)[0]
    letters = [text for text in axes.texts if len(text.get_text()) == 1]
    return min(letters, key=lambda text: abs(text.get_position()[0] - x)).get_text()


@pytest.mark.parametrize(
    ("label", "hemisphere", "pole"),
    [(LEFT_FRONTAL_POLE, "L", "A"), (RIGHT_OCCIPITAL_POLE, "R", "P")],
)
def test_orientation_labels_match_region_position(sphere_atlas, label, hemisphere, pole):
    brain = make_single_region_map(sphere_atlas, label)
    for direction, letter in (("x", pole), ("y", hemisphere), ("z", hemisphere)):
        axes, _ = get_views(neuro.plot_volume(brain, cuts=1, direction=direction)).values()
        assert find_nearest_letter(axes, get_unmasked_coordinates(axes).mean(0)) == letter
        captions = [text.get_text() for text in axes.texts if "mm" in text.get_text()]
        assert captions == [axes.get_label() + f" ({hemisphere})" * (direction == "x")]
        position = float(axes.get_label().split()[2].replace("−", "-"))
        assert position == pytest.approx(sphere_atlas.regions.loc[label, direction], abs=2)
    glass = get_views(neuro.plot_glass(brain))
    for name, letter in (("sagittal", pole), ("coronal", hemisphere), ("axial", hemisphere)):
        center = get_unmasked_coordinates(glass[name]).mean(0)
        assert find_nearest_letter(glass[name], center) == letter


def test_plot_volume_aligns_background_with_map(sphere_atlas):
    brain = neuro.RegionSpace(sphere_atlas).map(np.arange(1, 247))
    figure = neuro.plot_volume(brain, cuts=[10], bg_img=brain.to_nifti())
    background, values = get_views(figure)["z = 10 mm"].images
    assert (background.origin, background.get_extent()) == (values.origin, values.get_extent())
    np.testing.assert_array_equal(background.get_array().mask, values.get_array().mask)


def test_plot_glass_projects_signed_maximum(sphere_atlas):
    values = np.zeros(246)
    values[[210, 211]] = [-2, 1]  # the amygdalae overlap in the sagittal projection
    sagittal = get_views(neuro.plot_glass(neuro.RegionSpace(sphere_atlas).map(values)))["sagittal"]
    reference = get_views(neuro.plot_glass(make_single_region_map(sphere_atlas, 211, -2)))
    expected_count = len(get_unmasked_coordinates(reference["sagittal"]))
    assert (get_map_artist(sagittal).get_array() == -2).sum() == expected_count


def test_plot_volume_shows_top_regions_unsmoothed(sphere_atlas):
    values = np.arange(246.0)
    figure = neuro.plot_volume(neuro.RegionSpace(sphere_atlas).map(values), threshold=200, vmax=240)
    slices = [
        get_map_artist(axes) for name, axes in get_views(figure).items() if name.startswith("z")
    ]
    visible = {value for image in slices for value in image.get_array().compressed()}
    assert set(values[-6:]) <= visible <= set(values[200:])
    assert {image.get_interpolation() for image in slices} == {"nearest"}


def test_native_space_never_uses_mni_template():
    affine = nib.affines.from_matvec(nib.eulerangles.euler2mat(0.3) * 3, [-30, -30, 0])
    mask = make_image(np.ones((20, 20, 1), np.uint8), affine)
    values = np.zeros((20, 20))
    values[2:5, 14:17] = 1
    brain = neuro.VoxelSpace(mask).map(values)
    for plot in (neuro.plot_glass, neuro.plot_surface):
        with pytest.raises(ValueError, match="bg_img"):
            plot(brain)
    axes = get_views(neuro.plot_volume(brain))["z = 0 mm"]
    assert np.unique(axes.images[0].get_array().compressed()).size == 1  # the mask, not anatomy
    center = nib.affines.apply_affine(affine, [3, 15, 0])[:2]
    np.testing.assert_allclose(get_unmasked_coordinates(axes).mean(0), center, atol=1.5)
    anatomy = make_image(np.arange(400.0).reshape(20, 20, 1), affine)
    axes = get_views(neuro.plot_volume(brain, bg_img=anatomy))["z = 0 mm"]
    assert np.unique(axes.images[0].get_array().compressed()).size > 100
    with pytest.raises(ValueError, match="does not overlap"):
        neuro.plot_volume(
            brain, bg_img=make_image(np.ones((2, 2, 2)), affine + np.eye(4, k=3) * 500)
        )
