"""The surface figure, tested on its rendered pixels."""

import nibabel as nib
import numpy as np
import pytest
from matplotlib.colors import ListedColormap
from matplotlib.path import Path
from scipy.spatial import KDTree

import neuro
from neuro._io.surfaces import load_mesh
from neuro._plotting.layout.colors import POSITIVE_CMAP, ColorScale
from neuro._plotting.map_data import CellData
from neuro._plotting.surface.figure import colorize_view
from neuro._plotting.surface.rendering import rasterize_triangles
from neuro._plotting.surface.views import load_cortex, render_hemisphere, render_subcortex
from tests.neuro.helpers import (
    assert_legible,
    find_artist,
    get_colored_coordinates,
    get_figure_text,
    get_map_artist,
    get_pixel_coordinates,
    get_views,
    has_hue,
    make_image,
    render_pixels,
)

HEMISPHERES = ("left", "right")
ANTERIOR_SIGNS = {"left lateral": -1, "left medial": 1, "right lateral": 1, "right medial": -1}


@pytest.fixture(scope="module")
def annot(brainnetome_files):
    return neuro.brainnetome(brainnetome_files["volume"], brainnetome_files["annot"])


@pytest.fixture(scope="module")
def volume_only(brainnetome_files):
    return neuro.brainnetome(brainnetome_files["volume"])


def make_indicator_map(atlas, *labels):
    return neuro.RegionSpace(atlas).map(atlas.regions.index.isin(labels))


def test_regions_render_at_atlas_coordinates(brainnetome_files, real_data):
    """Compare each of the 246 regions with its vertices and voxels as nibabel reads them."""
    atlas = neuro.brainnetome(brainnetome_files["volume"], brainnetome_files["cortex"])
    space, mesh_directory = neuro.RegionSpace(atlas), real_data / "surface"
    dlabel, volume = nib.load(brainnetome_files["cortex"]), nib.load(brainnetome_files["volume"])
    keys, axis = np.asarray(dlabel.dataobj)[0].astype(int), dlabel.header.get_axis(1)
    inflated = [
        nib.load(mesh_directory / f"fs_LR.32k.{s}.inflated.surf.gii").agg_data()[0] for s in "LR"
    ]
    labels = np.asarray(volume.dataobj)

    def get_expected_points(label, name):
        if label > 210:
            voxels = nib.affines.apply_affine(volume.affine, np.argwhere(labels == label))
            return voxels[voxels[:, 2] == name, :2]
        hemisphere = 1 - label % 2
        assert name.startswith(HEMISPHERES[hemisphere])
        in_region = (keys == label + 210 * hemisphere) & (
            np.char.find(axis.name, HEMISPHERES[hemisphere].upper()) > 0
        )
        x, y, z = inflated[hemisphere][axis.vertex[in_region]].T
        tilt = np.radians(20 if "medial" in name else 10) * (-1 if hemisphere else 1)
        return np.column_stack([ANTERIOR_SIGNS[name] * y, z * np.cos(tilt) + x * np.sin(tilt)])

    cortex = load_cortex(space, mesh_directory)
    views = {
        n: render_hemisphere(cortex, HEMISPHERES.index(n.split()[0]), n.split()[1])
        for n in ANTERIOR_SIGNS
    }
    views |= render_subcortex(cortex.subcortical, CellData(space.map(np.ones(246)), None))
    for label in range(1, 247):
        cells = CellData(space.map(atlas.regions.index == label), None)
        scale, pixel_count = ColorScale.from_data(cells.color_data), 0
        for name, view in views.items():
            is_colored = has_hue(colorize_view(view, cells, scale, is_cortex=False))
            if is_colored.any():
                assert (name in ANTERIOR_SIGNS) == (label <= 210)
                points = get_pixel_coordinates(is_colored, view.bounds.ravel())[::5]
                distances, _ = KDTree(get_expected_points(label, name)).query(points)
                assert distances.max() < 3.5, (label, name)
                pixel_count += is_colored.sum()
        assert pixel_count > 100, label


@pytest.mark.parametrize("atlas", ["annot", "volume_only"])
def test_plot_surface_shows_regions_in_correct_hemisphere(atlas, request):
    """Assign each region a unique colour, and find that colour in the rendered figure."""
    atlas = request.getfixturevalue(atlas)
    ids = np.arange(1, 247)
    # Shading preserves the ratios between channels, so the ratios identify the region.
    palette = np.column_stack([np.ones(246), (ids % 16 + 0.5) / 17, (ids // 16 + 0.5) / 17])
    brain = neuro.RegionSpace(atlas).map(ids)
    figure = neuro.plot_surface(brain, cmap=ListedColormap(palette), vmin=0.5, vmax=246.5)
    figure.set_dpi(300)
    for name, axes in get_views(figure).items():
        if name == "colour bar":
            axes.set_visible(False)
        else:
            find_artist(axes, "borders").set_visible(False)
    pixels = render_pixels(figure)[::-1]
    rows, columns = np.nonzero(has_hue(pixels) & (pixels[..., 0] > 200))
    ratios = (pixels[rows, columns, 1:] / pixels[rows, columns, :1] * 17).astype(int)
    pixel_ids = ratios @ [1, 16]
    counts = np.bincount(pixel_ids, minlength=300)[ids]
    assert counts.min() >= 10
    left_fractions = np.bincount(pixel_ids, columns < pixels.shape[1] / 2, 300)[ids] / counts
    assert left_fractions[0:210:2].min() > 0.9
    assert left_fractions[1:210:2].max() < 0.1


def test_sampled_labels_match_surface_labels(annot, volume_only):
    sampled = load_cortex(neuro.RegionSpace(volume_only), None)
    expected_labels = (annot.surface.left + 1, annot.surface.right + 1)
    for vertex_labels, mesh, expected in zip(
        sampled.vertex_labels, sampled.meshes, expected_labels, strict=True
    ):
        assert (vertex_labels.labels == expected)[expected > 0].mean() > 0.75
        smoothing = mesh.smoothing_matrix
        near_wall = smoothing @ (smoothing @ (smoothing @ (expected == 0))) > 0
        assert vertex_labels.labels[~near_wall].all()
        start, stop = mesh.edges
        has_matching_neighbor = (
            np.bincount(start, vertex_labels.labels[start] == vertex_labels.labels[stop]) > 0
        )
        assert has_matching_neighbor.all()


def test_smoothing_changes_few_labels(annot):
    smoothed = load_cortex(neuro.RegionSpace(annot), None).vertex_labels[0].labels
    assert (smoothed == annot.surface.left + 1).mean() > 0.96


def test_subcortical_regions_are_detected_by_position(volume_only, aal):
    by_name = aal.regions["name"].str.match("Hippo|Amyg|Caud|Put|Pall|Thal|Cereb|Vermis")
    for atlas, expected in ((volume_only, np.arange(210, 246)), (aal, np.flatnonzero(by_name))):
        unnamed_space = neuro.RegionSpace(neuro.Atlas.from_files(atlas.volume))
        np.testing.assert_array_equal(
            np.unique(load_cortex(unnamed_space, None).subcortical.region_indices), expected
        )
        figure = neuro.plot_surface(unnamed_space.map(np.ones(len(atlas))))
        assert "Not in view" not in get_figure_text(figure)
        assert_legible(figure)


def test_plot_surface_dorsal_and_ventral_views(sphere_atlas):
    orbital, superior = 45, 2  # the left orbital gyrus, and the right superior frontal
    figure = neuro.plot_surface(
        make_indicator_map(sphere_atlas, orbital, superior), views=["dorsal", "ventral"]
    )
    colored_views = {
        name
        for name, axes in get_views(figure).items()
        if " " in name[:6] and get_colored_coordinates(axes).size
    }
    assert colored_views == {"left ventral", "right dorsal"}
    # Anterior points outward in both views.
    assert get_colored_coordinates(get_views(figure)["left ventral"])[:, 0].max() < 0
    assert get_colored_coordinates(get_views(figure)["right dorsal"])[:, 0].min() > 0
    assert_legible(figure)
    assert "Not in view: A11l_L" in get_figure_text(
        neuro.plot_surface(make_indicator_map(sphere_atlas, 45), views="dorsal")
    )
    with pytest.raises(ValueError, match="'lateral', 'medial', 'dorsal', 'ventral'"):
        neuro.plot_surface(make_indicator_map(sphere_atlas, 1), views=["top"])


def test_shading_preserves_hue_and_bounds_darkening(sphere_atlas):
    figure = neuro.plot_surface(neuro.RegionSpace(sphere_atlas).map(np.ones(246)), vmax=2)
    image = np.asarray(get_map_artist(get_views(figure)["left lateral"]).get_array())
    brightness = image[has_hue(image)][:, :3] / (255 * np.array(POSITIVE_CMAP(0.5)[:3]))
    assert 0.8 < brightness.min() < brightness.max() < 1.01
    assert np.median(brightness) > 0.93
    assert np.ptp(brightness, axis=1).max() < 0.03  # the hue is unchanged


def test_significance_outline_leaves_colors_unchanged(annot):
    brain = neuro.RegionSpace(annot).map(np.arange(246) - 100.5)
    significant = annot.regions.index.isin([21, 232])
    plain, marked = (
        get_views(neuro.plot_surface(brain, significant=s)) for s in (None, significant)
    )
    reference = get_views(neuro.plot_surface(make_indicator_map(annot, 21, 232)))
    outlined = []
    for name in list(plain)[:-1]:
        np.testing.assert_array_equal(
            get_map_artist(plain[name]).get_array(), get_map_artist(marked[name]).get_array()
        )
        (line,) = find_artist(marked[name], "significant").get_paths()
        if len(line):
            outlined.append(name)
            distances, _ = KDTree(get_colored_coordinates(reference[name])).query(line.vertices)
            assert distances.max() < 1.5
    assert outlined[0] == "left lateral"
    assert outlined[-1].startswith("z = ")


def test_plot_surface_draws_cortical_and_subcortical_voxels(sphere_atlas):
    grid = sphere_atlas.volume
    points = nib.affines.apply_affine(grid.affine, np.moveaxis(np.indices(grid.shape), 0, -1))
    blobs = [
        np.linalg.norm(points - center, axis=-1) < 7 for center in ([-46, 20, 26], [24, -62, -44])
    ]
    mask = make_image((blobs[0] | blobs[1]).astype(np.uint8), grid.affine)
    mask.set_sform(grid.affine, "mni")
    views = get_views(neuro.plot_surface(neuro.VoxelSpace(mask).map(1.0 * blobs[0] - blobs[1])))
    colored_views = [name for name in ANTERIOR_SIGNS if get_colored_coordinates(views[name]).size]
    assert colored_views == ["left lateral"]
    slices = [axes for name, axes in views.items() if name.startswith("z = −4")]
    np.testing.assert_allclose(get_colored_coordinates(slices[0]).mean(0), [24, -62], atol=1.5)


def test_plot_surface_locates_grayordinates(brainnetome_files, real_data):
    dlabel = nib.load(brainnetome_files["whole"])
    atlas = neuro.Atlas.from_files(dlabel)
    region_ids = atlas.regions.index[[20, 231]]
    space, mesh = neuro.GrayordinateSpace(dlabel), real_data / "surface"
    values = np.isin(np.asarray(dlabel.dataobj)[0], region_ids)
    dense = get_views(neuro.plot_surface(space.map(values), mesh=mesh, significant=values))
    parcels = get_views(neuro.plot_surface(make_indicator_map(atlas, *region_ids), mesh=mesh))
    for name in ANTERIOR_SIGNS:
        actual, expected = (
            get_colored_coordinates(dense[name]),
            get_colored_coordinates(parcels[name]),
        )
        assert len(actual) == pytest.approx(len(expected), rel=0.1, abs=50)
    assert len(get_colored_coordinates(dense["left lateral"])) > 1000
    subcortical_points = np.vstack(
        [get_colored_coordinates(axes) for name, axes in dense.items() if name.startswith("z")]
    )
    volume = atlas.surface.subcortical
    expected_points = volume.grid.get_coordinates(volume.voxels[volume.region_indices == 231])
    assert KDTree(expected_points[:, :2]).query(subcortical_points)[0].max() < 2


def test_plot_surface_rejects_mismatched_mesh(annot, real_data):
    with pytest.raises(ValueError, match="the map is on fsaverage5"):
        neuro.plot_surface(make_indicator_map(annot, 1), mesh=load_mesh(real_data / "surface"))


def test_rasterize_triangles_matches_matplotlib_containment():
    triangles = np.random.default_rng(0).uniform(0, 40, (12, 3, 2))
    fragments = rasterize_triangles(triangles, (40, 40))
    centers = np.column_stack(np.divmod(np.arange(1600), 40))[:, ::-1] + 0.5
    expected = np.full(1600, -1)
    for face, corners in enumerate(triangles):
        expected[Path(corners).contains_points(centers)] = face
    np.testing.assert_array_equal(fragments.pixels, np.flatnonzero(expected >= 0))
    np.testing.assert_array_equal(fragments.faces, expected[fragments.pixels])
    reconstructed = np.einsum("pc,pcx->px", fragments.weights, triangles[fragments.faces])
    np.testing.assert_allclose(reconstructed, centers[fragments.pixels], atol=0.01)
