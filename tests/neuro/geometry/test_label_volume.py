import nibabel as nib
import numpy as np

import neuro
from neuro import Atlas
from tests.neuro.helpers import (
    assert_legible,
    flip_image,
    get_drawn_texts,
    get_map_artist,
    get_views,
    make_image,
)


def test_compute_nodes_stays_within_bilateral_label(sphere_atlas, tmp_path):
    labels = np.asarray(sphere_atlas.volume.dataobj)
    bilateral_labels = np.where(np.isin(labels, [21, 22, 105, 106, 135, 136]), (labels + 1) // 2, 0)
    volume = make_image(bilateral_labels.astype(np.int16), sphere_atlas.volume.affine)
    results = []
    for number, stored in enumerate([volume, flip_image(volume)]):
        atlas = Atlas.from_files(stored)
        assert atlas.regions["x"].abs().max() < 10
        brain = neuro.EdgeSpace(atlas, "tril").map([1, 2, 3])
        nodes = np.loadtxt(brain.save(tmp_path / str(number)) / "brainnet.node", usecols=range(3))
        voxels = nib.affines.apply_affine(np.linalg.inv(volume.affine), nodes).round().astype(int)
        assert bilateral_labels[*voxels.T].tolist() == [11, 53, 68]
        endpoints = np.vstack(
            get_map_artist(get_views(neuro.plot_connectome(brain))["axial"]).get_segments()
        )
        np.testing.assert_allclose(np.unique(endpoints, axis=0), np.unique(nodes[:, :2], axis=0))
        np.testing.assert_array_equal(
            np.asarray(atlas.with_spheres().volume.dataobj)[*voxels.T], [11, 53, 68]
        )
        results.append(nodes)
    np.testing.assert_array_equal(*results)


def test_compute_nodes_avoids_midline_for_networks(real_data):
    parcels = neuro.brainnetome(real_data / "brainnetome" / "BN_Atlas_246_3mm.nii.gz")
    networks = np.append(0, parcels.regions["network"].factorize()[0] + 1).astype(np.int16)
    labels = networks[np.asarray(parcels.volume.dataobj)]
    atlas = Atlas.from_files(make_image(labels, parcels.volume.affine)).subset(range(1, 8))
    assert np.abs(atlas.compute_nodes(np.arange(7))[:, 0]).min() > 8
    for shown, has_note in ((atlas, True), (parcels, False)):
        space = neuro.EdgeSpace(shown, "tril")
        figure = neuro.plot_connectome(space.map(np.arange(space.shape[0])))
        assert any("Bilateral" in text.get_text() for text in get_drawn_texts(figure)) == has_note
        assert_legible(figure)


def test_compute_nodes_moves_only_outside_centroids():
    labels = np.zeros((9, 9, 3), np.int16)
    labels[:, :, 0] = 1  # a plate across the midline
    labels[0, :, 2] = labels[:, 0, 2] = 2  # a bend
    atlas = Atlas.from_files(make_image(labels, nib.affines.from_matvec(np.eye(3), [-4, 0, 0])))
    assert atlas.compute_nodes(np.arange(2)).tolist() == [[0, 4, 0], [-4, 2, 2]]
