import nibabel as nib
import numpy as np
import pytest
from nilearn import datasets
from nilearn.maskers import NiftiLabelsMasker
from scipy import ndimage

import neuro
from neuro import Atlas
from tests.neuro.helpers import (
    flip_image,
    get_voxel_coordinates,
    make_image,
    make_label_table,
    make_line_image,
)


def test_brainnetome_table_has_published_structure():
    regions = neuro.brainnetome().regions
    assert list(regions.index) == list(range(1, 247))
    assert regions[["name", "gyrus", "lobe"]].nunique().tolist() == [246, 24, 7]
    assert list(regions["hemisphere"]) == ["L", "R"] * 123
    assert list(np.sign(regions["x"])) == [-1, 1] * 123
    assert list(regions.index[regions["network"] == "Unassigned"]) == [165, 177, 178]
    assert list(regions.index[regions["network"] == "Subcortical"]) == list(range(211, 247))


@pytest.mark.parametrize("resolution", [1, 2, 3])
def test_brainnetome_centroids_match_real_volumes(real_data, resolution):
    volume = nib.load(real_data / "brainnetome" / f"BN_Atlas_246_{resolution}mm.nii.gz")
    labels = np.asarray(volume.dataobj)
    centers = ndimage.center_of_mass(labels > 0, labels, range(1, 247))
    expected = nib.affines.apply_affine(volume.affine, centers)
    atlas = neuro.brainnetome(volume)
    np.testing.assert_allclose(atlas.regions[["x", "y", "z"]], expected, atol=1e-9)
    np.testing.assert_allclose(
        neuro.brainnetome().regions[["x", "y", "z"]], expected, atol=resolution
    )
    np.testing.assert_array_equal(atlas.volume.dataobj, labels)


def test_from_files_loads_real_label_tables(real_data, aal):
    directory = real_data / "label_tables"
    mricron = Atlas.from_files(directory / "aal.nii.gz", directory / "aal.nii.txt")
    assert list(mricron.regions["name"]) == list(aal.regions["name"])
    assert aal.regions["hemisphere"].value_counts().tolist() == [54, 54, 8]
    volume = real_data / "brainnetome" / "BN_Atlas_246_3mm.nii.gz"
    with pytest.warns(UserWarning, match="10 of 256 regions are absent.*Cerebellum_Region1"):
        extended = Atlas.from_files(volume, directory / "atlas-Brainnetome246Ext_dseg.tsv")
    assert list(extended.regions["name"][:246]) == list(neuro.brainnetome().regions["name"])


def test_from_files_matches_names_by_id():
    with pytest.warns(UserWarning, match=r"A \(id 1\), B \(id 2\)\. They keep") as caught:
        atlas = Atlas.from_files(make_line_image([3, 4, 5]), make_label_table("ABCDE"))
    assert caught[0].filename == __file__
    assert atlas.regions.dropna().set_index("name")["x"].to_dict() == {"C": 0, "D": 1, "E": 2}
    image = neuro.RegionSpace(atlas).map([10, 20, 30, 40, 50]).to_nifti()
    assert image.get_fdata().ravel().tolist() == [30, 40, 50]


def test_resample_to_keeps_columns_of_lost_regions():
    atlas = Atlas.from_files(make_line_image([1, 2, 3]), make_label_table("ABC"))
    scan = make_image(np.array([10.0, 30.0]).reshape(2, 1, 1), np.diag([2, 1, 1, 1]))
    with pytest.warns(UserWarning, match=r"B \(id 2\)"):
        coarse = atlas.resample_to(scan)
    with pytest.warns(UserWarning, match=r"B \(id 2\)"):
        np.testing.assert_array_equal(coarse.extract(scan), [[10, np.nan, 30]])
    image = neuro.RegionSpace(coarse).map([10, 20, 30]).to_nifti()
    assert image.get_fdata().ravel().tolist() == [10, 30]


def test_brainnetome_rejects_256_regions(sphere_atlas):
    labels = np.asarray(sphere_atlas.volume.dataobj).copy()
    labels[0, 0, :10] = np.arange(248, 258)
    with pytest.raises(ValueError, match=r"256 labels.*246 regions.*248"):
        neuro.brainnetome(make_image(labels, sphere_atlas.volume.affine))
    with pytest.raises(ValueError, match=r"246 regions.*256 regions"):
        neuro.RegionSpace(sphere_atlas).map(np.ones(256))
    with pytest.raises(ValueError, match=r"246 regions.*256 regions with diagonal=False"):
        neuro.EdgeSpace(sphere_atlas, "tril").map(np.ones(256 * 255 // 2))


def test_brainnetome_rejects_other_atlas(sphere_atlas):
    pairs = np.random.default_rng(0).permutation(np.arange(1, 247).reshape(-1, 2))
    shuffled = np.append(0, pairs)[np.asarray(sphere_atlas.volume.dataobj)].astype(np.int16)
    with pytest.raises(ValueError, match="not the Brainnetome Atlas"):
        neuro.brainnetome(make_image(shuffled, sphere_atlas.volume.affine))


def test_brainnetome_rejects_mirrored_volume(sphere_atlas):
    volume = sphere_atlas.volume
    with pytest.raises(ValueError, match=r"246 of 246 regions.*mirrored"):
        neuro.brainnetome(make_image(np.asarray(volume.dataobj), flip_image(volume).affine))


@pytest.mark.parametrize(
    "names",
    [
        ("A_R", "A_L"),
        ("Right Insula", "Left Insula"),
        ("ctx-rh-a", "ctx-lh-b"),
        ("R V1", "V2"),
        ("rAMG", "lAMG"),
        ("RightThal", "LeftThal"),
        ("ThalamusR", "ThalamusL"),
        ("ThalRight", "ThalLeft"),
        ("RAmyg", "LAmyg"),
        ("V1R", "V1L"),
        ("rhInsula", "lhInsula"),
    ],
)
def test_from_files_rejects_mirrored_table(names):
    volume = make_image(
        np.array([1, 0, 2], np.uint8).reshape(3, 1, 1),
        nib.affines.from_matvec(np.diag([30, 1, 1]), [-30, 0, 0]),
    )
    with pytest.raises(ValueError, match="other hemisphere"):
        Atlas.from_files(volume, make_label_table(names))
    assert (
        Atlas.from_files(volume, make_label_table(names[::-1])).regions.loc[2, "hemisphere"] == "R"
    )


def test_brainnetome_accepts_native_space_volume(sphere_atlas):
    affine = sphere_atlas.volume.affine + np.outer([40, 30, 0, 0], [0, 0, 0, 1])
    atlas = neuro.brainnetome(make_image(np.asarray(sphere_atlas.volume.dataobj), affine))
    assert atlas.volume.header["sform_code"] == 2
    with pytest.raises(ValueError, match="MNI space"):
        neuro.plot_glass(neuro.RegionSpace(atlas).map(np.ones(246)))


def test_from_files_rejects_unknown_orientation():
    unknown = nib.Nifti1Image(np.ones((2, 2, 2), np.uint8), None)
    with pytest.raises(ValueError, match="left and right are unknown"):
        Atlas.from_files(unknown)
    conflicting = make_line_image([1, 2])
    conflicting.header.set_qform(np.diag([-1, 1, 1, 1]), 1)
    with pytest.raises(ValueError, match="mirror each other"):
        Atlas.from_files(conflicting)


@pytest.mark.parametrize(
    "data",
    [
        np.array([0, 2001, 9170], np.int16).reshape(3, 1, 1),
        np.array([0, 2001, 9170], np.float32).reshape(3, 1, 1),
        np.array([np.nan, 2001, 9170]).reshape(3, 1, 1),
        np.array([0, 2001, 9170], np.int32).reshape(3, 1, 1, 1),
    ],
)
def test_from_files_accepts_any_label_dtype(data, tmp_path):
    make_image(data).to_filename(tmp_path / "labels.nii.gz")
    assert Atlas.from_files(tmp_path / "labels.nii.gz").regions["x"].to_dict() == {2001: 1, 9170: 2}


@pytest.mark.parametrize("value", [1.5, -1, np.inf, 1e-9, 2001.25])
def test_from_files_rejects_non_integer_labels(value):
    with pytest.raises(ValueError, match="integer labels"):
        Atlas.from_files(make_line_image([1, value], float))


def test_from_files_rejects_invalid_volumes(sphere_atlas, tmp_path):
    path = tmp_path / "atlas.nii.gz"
    sphere_atlas.volume.to_filename(path)
    path.write_bytes(path.read_bytes()[:-2000])
    with pytest.raises(ValueError, match="truncated"):
        Atlas.from_files(path)
    path.write_text("<html>Sign in</html>")
    with pytest.raises(ValueError, match="not a readable image"):
        Atlas.from_files(path)
    with pytest.raises(ValueError, match="probabilistic"):
        Atlas.from_files(make_image(np.ones((2, 2, 2, 3))))
    with pytest.raises(ValueError, match="no labels"):
        Atlas.from_files(make_line_image([0, 0]), make_label_table("AB"))
    with pytest.raises(TypeError, match="path or a nibabel image"):
        Atlas.from_files(np.ones((2, 2, 2)))


def test_from_nilearn_loads_fetcher_result(tmp_path):
    directory = tmp_path / "schaefer_2018"
    directory.mkdir()
    names = [f"7Networks_{side}_Vis_{i}" for side in ("LH", "RH") for i in range(1, 51)]
    lines = [f"{i}\t{name}\t1\t2\t3\t0\n" for i, name in enumerate(names, start=1)]
    (directory / "Schaefer2018_100Parcels_7Networks_order.txt").write_text("".join(lines))
    make_line_image(range(101)).to_filename(
        directory / "Schaefer2018_100Parcels_7Networks_order_FSLMNI152_1mm.nii.gz"
    )
    # The files are in nilearn's cache, and the address is local in case it looks further.
    fetched = datasets.fetch_atlas_schaefer_2018(
        100, data_dir=tmp_path, base_url=tmp_path.as_uri() + "/", verbose=0
    )
    regions = Atlas.from_files(fetched).regions
    assert list(regions["name"]) == names
    assert list(regions["x"]) == list(range(1, 101))
    assert set(regions["network"]) == {"Vis"}
    with pytest.raises(ValueError, match="Probabilistic"):
        Atlas.from_nilearn({"maps": fetched.maps, "atlas_type": "probabilistic"})


def test_subset_keeps_region_voxels(sphere_atlas):
    part = sphere_atlas.subset([5, 106, 211])
    labels = np.asarray(sphere_atlas.volume.dataobj)
    np.testing.assert_array_equal(part.volume.dataobj, labels * np.isin(labels, [5, 106, 211]))
    with pytest.warns(UserWarning, match="ascending id"):
        assert list(sphere_atlas.subset([2, 1]).regions.index) == [1, 2]
    for ids in ([0, 1], [], [1, 1], ["A8m_L"], [True, False]):
        with pytest.raises(ValueError, match="label ids"):
            sphere_atlas.subset(ids)


def test_with_spheres_labels_voxels_within_radius():
    atlas = Atlas(make_label_table("AB", x=[-3, 4.5], y=[0, 0], z=[0, 101])).with_spheres(9)
    volume = atlas.volume
    grid = nib.affines.apply_affine(volume.affine, np.moveaxis(np.indices(volume.shape), 0, -1))
    for label, center in atlas.regions[["x", "y", "z"]].iterrows():
        inside = np.linalg.norm(grid - center.to_numpy(), axis=-1) <= 9
        np.testing.assert_array_equal(np.asarray(volume.dataobj) == label, inside)
    with pytest.raises(ValueError, match="no centroid for A"):
        Atlas(make_label_table("AB")).with_spheres()


def test_regions_rejects_in_place_reordering(small_atlas):
    small_atlas.regions.index = [2, 1, 3, 4]
    with pytest.raises(ValueError, match="reordered"):
        neuro.RegionSpace(small_atlas).map([1, 2, 3, 4]).regions()


def test_resample_to_ignores_storage_orientation(sphere_atlas):
    between = make_image(
        np.zeros((60, 72, 60), np.uint8), nib.affines.from_matvec(np.eye(3) * 3, [-89, -125, -71])
    )
    first, second = (
        neuro.brainnetome(v).resample_to(between)
        for v in (sphere_atlas.volume, flip_image(sphere_atlas.volume))
    )
    np.testing.assert_array_equal(first.volume.dataobj, second.volume.dataobj)
    moved = get_voxel_coordinates(first.volume, np.asarray(first.volume.dataobj) == 211).mean(0)
    np.testing.assert_allclose(
        moved, sphere_atlas.regions.loc[211, ["x", "y", "z"]].tolist(), atol=1.5
    )


@pytest.mark.parametrize("layout", ["C", "F"])
def test_extract_matches_nilearn(layout):
    rng = np.random.default_rng(0)
    labels = make_image(rng.choice([0, 3, 7, 2001], (6, 7, 8)).astype(np.int16))
    scan = make_image(np.asarray(rng.normal(10_000, 50, (6, 7, 8, 9)), order=layout))
    expected = NiftiLabelsMasker(labels, standardize=None).fit_transform(scan)
    atlas = Atlas.from_files(labels)
    np.testing.assert_allclose(atlas.extract(scan), expected, rtol=1e-12)
    np.testing.assert_allclose(atlas.extract(flip_image(scan)), expected, rtol=1e-12)
    reoriented = scan.as_reoriented([[2, 1], [0, -1], [1, 1]])
    np.testing.assert_allclose(atlas.extract(reoriented), expected, rtol=1e-12)


def test_extract_rejects_other_grid():
    atlas = Atlas.from_files(make_line_image([1, 2]))
    shifted = make_image(np.ones((2, 1, 1)), nib.affines.from_matvec(np.eye(3), [0.5, 0, 0]))
    with pytest.raises(ValueError, match=r"must be in the atlas's space.*resample_to"):
        atlas.extract(shifted)
    with pytest.raises(ValueError, match=r"must be in the atlas's space.*resample_to"):
        neuro.VoxelSpace(shifted, atlas)


def test_extract_rejects_nan_outside_mask():
    atlas = Atlas.from_files(make_line_image([0, 1, 2, 2]), make_label_table("AB"))
    scan = make_line_image([np.nan, 4, 6, np.nan], float)
    with pytest.raises(ValueError, match=r"B \(id 2\), in volumes 0"):
        atlas.extract(scan)
    assert atlas.extract(scan, mask=make_line_image([0, 1, 1, 0])).tolist() == [[4, 6]]


def test_atlas_ignores_ambiguous_hemisphere_letters():
    names = ["lPFC", "rPFC", "IPL", "rACC", "PSL", "LOC"]
    assert set(Atlas(make_label_table(names)).regions["hemisphere"]) == {"Unassigned"}
    assert set(Atlas(make_label_table(names[:2], hemi="both")).regions["hemisphere"]) == {
        "Unassigned"
    }


def test_brainnetome_error_shows_cerebellum_removal(sphere_atlas):
    labels = np.asarray(sphere_atlas.volume.dataobj).copy()
    labels[30:58, 30, 10] = np.arange(247, 275)
    volume = make_image(labels, sphere_atlas.volume.affine)
    with pytest.raises(ValueError, match="274 labels") as error:
        neuro.brainnetome(volume)
    suggestion = str(error.value).split("246 regions with ")[1].rstrip(".")
    atlas = eval(suggestion, {"neuro": neuro, "volume": volume})
    np.testing.assert_array_equal(atlas.volume.dataobj, sphere_atlas.volume.dataobj)
