import numpy as np
import pandas as pd
import pytest

import neuro
from neuro._io.surfaces import load_mesh
from tests.neuro.helpers import make_label_table
from tests.neuro.surfaces import (
    NAMES,
    make_dlabel,
    make_dtseries,
    make_label_gifti,
    save_image,
    write_annot,
)

APARC = ["unknown", "cuneus", "insula"]


def test_from_files_reads_dlabel(tmp_path):
    atlas = neuro.Atlas.from_files(save_image(make_dlabel(), tmp_path / "small.dlabel.nii"))
    assert atlas.name == "small"
    assert atlas.regions["name"].to_dict() == {key: NAMES[key] for key in range(1, 6)}
    assert atlas.surface.left.tolist() == [0, 0, -1, 2, -1, -1]
    assert atlas.surface.right.tolist() == [-1, 3, 1, -1, 1, 3]
    assert np.argwhere(atlas.surface.subcortical.to_label_array() == 5).tolist() == [
        [1, 0, 1],
        [2, 1, 1],
    ]
    assert atlas.volume is None


def test_subset_relabels_surface():
    surface = neuro.Atlas.from_files(make_dlabel()).subset([3, 4]).surface
    assert surface.left.tolist() == [-1, -1, -1, 0, -1, -1]
    assert surface.right.tolist() == [-1, 1, -1, -1, -1, 1]
    assert surface.subcortical is None


@pytest.mark.parametrize("form", ["annot", "gii"])
def test_from_files_separates_hemispheres_with_shared_ids(form, tmp_path):
    left, right = [0, 1, 2, 2], [2, 1, 0, 1]
    pair = (
        write_annot(tmp_path / "lh.a.annot", left, APARC),
        write_annot(tmp_path / "rh.a.annot", right, APARC),
    )
    if form == "gii":
        pair = (
            save_image(make_label_gifti(left, APARC, "Left"), tmp_path / "one.label.gii"),
            save_image(make_label_gifti(right, APARC, "Right"), tmp_path / "two.label.gii"),
        )
    atlas = neuro.Atlas.from_files(pair)
    names = {1: "cuneus_L", 2: "insula_L", 3: "cuneus_R", 4: "insula_R"}
    assert atlas.regions["name"].to_dict() == names
    assert atlas.surface.right.tolist() == [3, 2, -1, 2]
    values = {"ctx-rh-insula": 4, "ctx-lh-insula": 2, "ctx-rh-cuneus": 3, "ctx-lh-cuneus": 1}
    assert neuro.RegionSpace(atlas).map(values).values.tolist() == [1, 2, 3, 4]
    with pytest.raises(ValueError, match=r"\(left, right\)"):
        neuro.Atlas.from_files(pair[::-1])
    with pytest.raises(ValueError, match="both hemispheres"):
        neuro.Atlas.from_files(pair[0])


def test_from_files_drops_medial_wall():
    names = NAMES | {1: "front", 3: "Medial_wall"}
    regions = neuro.Atlas.from_files(make_dlabel(names=names)).regions
    assert regions["hemisphere"].to_dict() == {1: "L", 2: "R", 4: "R", 5: "L"}


def test_from_files_prefers_names_to_ids():
    names = ["nucleus_L", "back_R", "back_L", "front_R", "front_L"]
    atlas = neuro.Atlas.from_files(make_dlabel(), make_label_table(names, lobe=list("abcde")))
    assert atlas.surface.left.tolist() == [4, 4, -1, 2, -1, -1]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("abcd", "neither by name nor by id: nucleus_L"),
        (["back_L", "b", "c", "d", "e"], "neither by name nor by id: back_L"),
        ("abcde", "contradict each other"),
        (["p1_R", "p2_L", "p3", "p4", "p5"], "other hemisphere"),
    ],
)
def test_from_files_rejects_mismatched_table(names, message):
    with pytest.raises(ValueError, match=message):
        neuro.Atlas.from_files(make_dlabel(), make_label_table(names))


def test_from_files_rejects_invalid_cifti(tmp_path):
    with pytest.raises(ValueError, match=r"got a dtseries.*atlas\.extract"):
        neuro.Atlas.from_files(make_dtseries(np.ones((2, 11), np.float32)))
    path = save_image(make_dlabel(), tmp_path / "cut.dlabel.nii")
    content = path.read_bytes()
    for length in (700, len(content) - 8):
        path.write_bytes(content[:length])
        with pytest.raises(ValueError, match="truncated"):
            neuro.Atlas.from_files(path)
    with pytest.raises(ValueError, match="not the Brainnetome Atlas: it has 4"):
        neuro.brainnetome(surface=make_dlabel(names=dict.fromkeys(NAMES, "")))
    with pytest.raises(ValueError, match="not the Brainnetome Atlas: its labels have other names"):
        neuro.brainnetome(surface=make_dlabel())


def test_from_files_explains_cifti_1(tmp_path):
    path = save_image(make_dlabel(), tmp_path / "old.dlabel.nii")
    content = path.read_bytes().replace(b'<CIFTI Version="2', b'<CIFTI Version="1')
    path.write_bytes(content)
    with pytest.raises(ValueError, match=r"^surface is a CIFTI-1 file.*-cifti-version-convert"):
        neuro.Atlas.from_files(path)


def test_surface_atlas_works_without_volume(tmp_path):
    brain = neuro.EdgeSpace(neuro.Atlas.from_files(make_dlabel()), "tril").map(np.arange(10))
    assert brain.regions()["importance"].tolist() == [2.5, 3.25, 4, 5.25, 7.5]
    assert len(pd.read_csv(brain.save(tmp_path) / "edges.tsv", sep="\t")) == 10
    assert neuro.plot_circle(brain).axes
    assert neuro.plot_blocks(brain).axes
    with pytest.raises(ValueError, match="no volume, only labels on the 6-vertex surface"):
        brain.to_nifti()


@pytest.mark.parametrize("form", ["cortex", "whole", "annot"])
def test_brainnetome_surface_matches_centroids(brainnetome_files, real_data, form):
    atlas = neuro.brainnetome(brainnetome_files["volume"], brainnetome_files[form])
    mesh = load_mesh("fsaverage5" if form == "annot" else real_data / "surface")
    assert mesh.name == atlas.surface.mesh
    rows = np.concatenate([atlas.surface.left, atlas.surface.right])
    points = pd.DataFrame(np.vstack([mesh.left.anatomical, mesh.right.anatomical]))
    centers = points[rows >= 0].groupby(rows[rows >= 0]).mean()
    assert list(centers.index) == list(range(210))
    distances = np.linalg.norm(centers.to_numpy() - atlas.compute_nodes(np.arange(210)), axis=1)
    assert np.median(distances) < 4
    assert distances.max() < 20
    assert set(atlas.surface.subcortical.region_indices) == set(range(210, 246))


def test_merged_dlabel_matches_published_labels(brainnetome_files):
    published = neuro.brainnetome(brainnetome_files["volume"], brainnetome_files["cortex"]).surface
    merged = neuro.brainnetome(surface=brainnetome_files["whole"]).surface
    np.testing.assert_array_equal(
        published.get_region_indices(merged.axis, ""), merged.get_region_indices(merged.axis, "")
    )


def test_from_files_accepts_zero_voxel_sizes(real_data):
    path = real_data / "surface" / "Schaefer2018_100Parcels_7Networks_order.dlabel.nii"
    atlas = neuro.Atlas.from_files(path)
    assert atlas.regions["network"].nunique() == 7
    assert set(atlas.surface.right) == {-1, *range(50, 100)}
    with pytest.raises(ValueError, match=r"mesh is fsaverage5.*map is on fs_LR_32k"):
        load_mesh("fsaverage5").check_labels(atlas.surface)


def test_load_mesh_checks_sulc_sign_and_order(real_data):
    for source in ("fsaverage5", real_data / "surface"):
        left = load_mesh(source).left
        from_centre = np.linalg.norm(left.anatomical - left.anatomical.mean(0), axis=1)
        assert np.corrcoef(left.sulc, from_centre)[0, 1] < -0.3
    pair = [real_data / "surface" / f"fs_LR.32k.{side}.inflated.surf.gii" for side in "LR"]
    assert load_mesh(pair).name == "fs_LR_32k"
    with pytest.raises(ValueError, match="to the right of"):
        load_mesh(pair[::-1])
