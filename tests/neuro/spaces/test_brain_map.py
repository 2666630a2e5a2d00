import itertools

import nibabel as nib
import numpy as np
import pytest
from nilearn.maskers import NiftiLabelsMasker

import neuro
from neuro import Atlas, EdgeSpace, RegionSpace
from tests.neuro.helpers import make_image, make_label_table, make_line_image, make_noise

PARTS = {
    None: abs,
    "abs": abs,
    "signed": float,
    "positive": lambda value: max(value, 0),
    "negative": lambda value: min(value, 0),
}


@pytest.mark.parametrize("order", ["tril", "triu", "matrix"])
@pytest.mark.parametrize("diagonal", [False, True])
@pytest.mark.parametrize("part", PARTS)
def test_regions_and_blocks_match_reference_loop(order, diagonal, part):
    groups = list("abacbbca")
    space = EdgeSpace(Atlas(make_label_table("ABCDEFGH", lobe=groups)), order, diagonal)
    brain = space.map(make_noise(space))
    pairs = [(i, j) for i in range(8) for j in range(i + diagonal)]
    edges = {pair: PARTS[part](brain.matrix()[pair]) for pair in pairs}
    regions, blocks = brain.regions(part), brain.blocks("lobe", part)
    for i in range(8):
        selected = [value for pair, value in edges.items() if i in pair]
        assert regions["importance"].iloc[i] == pytest.approx(np.mean(selected))
        assert regions["n_features"].iloc[i] == len(selected)
    for a, b in itertools.product("abc", repeat=2):
        selected = [value for (i, j), value in edges.items() if {groups[i], groups[j]} == {a, b}]
        assert blocks.loc[a, b] == pytest.approx(np.mean(selected))


def test_map_averages_entries_before_absolute_value():
    brain = EdgeSpace(Atlas(make_label_table("AB")), "matrix").map([[np.nan, 3], [-1, 9]])
    assert brain.matrix().tolist() == [[0, 1], [1, 0]]
    assert brain.regions()["importance"].tolist() == [1, 1]


def test_default_part_keeps_unaveraged_signs():
    atlas = Atlas.from_files(make_line_image([1, 2]), make_label_table("AB", lobe=["a", "a"]))
    regions = RegionSpace(atlas).map([-3, 1])
    voxels = neuro.VoxelSpace(make_line_image([1, 1]), atlas).map([-3, 1])
    assert regions.regions()["importance"].tolist() == [-3, 1]
    assert voxels.regions()["importance"].tolist() == [3, 1]
    for brain in (regions, voxels):
        assert brain.to_nifti().get_fdata().ravel().tolist() == [-3, 1]
        assert brain.blocks("lobe").to_dict() == {"a": 2}
        with pytest.raises(ValueError, match="needs a map of edges"):
            brain.matrix()


def test_edges_sorts_by_absolute_value():
    space = EdgeSpace(neuro.brainnetome().subset(range(1, 21)), "tril")
    brain = space.map(make_noise(space).round(1))
    edges = brain.edges()
    assert edges["importance"].abs().is_monotonic_decreasing
    assert (brain.matrix()[edges["source"] - 1, edges["target"] - 1] == edges["importance"]).all()
    for top in (0, 1, 17, 190, 500):
        assert brain.edges(top).equals(edges.head(top))
    with pytest.raises(ValueError, match="top must be an integer"):
        brain.edges(-1)


def test_brain_map_rejects_invalid_arguments(small_atlas):
    brain = RegionSpace(small_atlas).map(np.ones(4))
    with pytest.raises(ValueError, match="'gyrus', 'lobe', 'network'"):
        brain.blocks("gyri")
    with pytest.raises(ValueError, match="'abs', 'signed'"):
        brain.regions("absolute")
    with pytest.raises(ValueError, match="with_spheres"):
        brain.to_nifti()


def test_blocks_accepts_added_column(small_atlas):
    small_atlas.regions["system"] = ["b", "b", None, "a"]
    brain = RegionSpace(small_atlas).map([1, 3, 5, 7])
    assert brain.blocks("system").to_dict() == {"b": 2, "Unassigned": 5, "a": 7}
    assert brain.blocks(["gyrus", "hemisphere"]).to_dict() == {"SFG L": 3, "SFG R": 5}


def test_blocks_rejects_inconsistent_spellings():
    brain = RegionSpace(Atlas(make_label_table("ABC", lobe=["Frontal", "frontal.", "Limbic"]))).map(
        [1, 2, 3]
    )
    with pytest.raises(ValueError, match=r"'Frontal', 'frontal\.'.*spellings"):
        brain.blocks("lobe")


def test_ranked_blocks_is_unbiased_by_size():
    space = EdgeSpace(neuro.brainnetome(), "tril")
    tables = [space.map(make_noise(space, seed)).ranked_blocks() for seed in range(60)]
    sizes = tables[0]["n_features"]
    small = sizes.quantile(0.3)
    by_score = np.mean([blocks["n_features"].head(5) <= small for blocks in tables])
    by_mean = np.mean([b.nlargest(5, "importance")["n_features"] <= small for b in tables])
    assert by_score == pytest.approx((sizes <= small).mean(), abs=0.1)
    assert by_mean > by_score + 0.25
    assert abs(np.mean([b["importance"].corr(b["n_features"]) for b in tables])) < 0.05
    assert sizes.sum() == 30135


def test_ranked_blocks_scores_match_formula():
    space = EdgeSpace(neuro.brainnetome(), "tril")
    values = make_noise(space)
    blocks = space.map(values).ranked_blocks("lobe")
    expected = (blocks["importance"] - np.abs(values).mean()) * blocks["n_features"] ** 0.5
    np.testing.assert_allclose(blocks["score"], expected)
    assert blocks["score"].is_monotonic_decreasing
    assert space.map(values).ranked_blocks("lobe", "negative")["score"].is_monotonic_increasing


def test_to_nifti_matches_nilearn():
    labels = make_image(
        np.random.default_rng(0).choice([0, 3, 7, 2001], (6, 7, 8)).astype(np.int16)
    )
    values = np.array([0.5, -2, 8])
    expected = NiftiLabelsMasker(labels).fit().inverse_transform(values).get_fdata()
    result = RegionSpace(Atlas.from_files(labels)).map(values).to_nifti()
    np.testing.assert_array_equal(result.get_fdata(), expected)


def test_to_nifti_preserves_small_values_and_header(sphere_atlas, tmp_path):
    bytes_only = make_image(
        np.asarray(sphere_atlas.volume.dataobj, np.uint8), sphere_atlas.volume.affine
    )
    space = RegionSpace(neuro.brainnetome(bytes_only))
    space.map(np.full(246, 0.002)).to_nifti().to_filename(tmp_path / "map.nii.gz")
    loaded = nib.load(tmp_path / "map.nii.gz")
    assert np.unique(loaded.dataobj).tolist() == [0, np.float32(0.002)]
    header = loaded.header
    assert (header["sform_code"], header["qform_code"], header["intent_code"]) == (4, 4, 0)
    assert (header.get_data_dtype(), header.get_xyzt_units()[0]) == (np.float32, "mm")
    np.testing.assert_array_equal(header.get_qform(), bytes_only.affine)
    np.testing.assert_array_equal(header.get_sform(), bytes_only.affine)
    with pytest.raises(ValueError, match="outside float32's range"):
        space.map(np.full(246, 1e-60)).to_nifti()


def test_to_nifti_omits_qform_when_sheared():
    mask = make_line_image([1, 1])
    mask.set_sform([[2, 1, 0, 0], [0, 2, 0, 0], [0, 0, 2, 0], [0, 0, 0, 1]], "scanner")
    result = neuro.VoxelSpace(mask).map([1, 2]).to_nifti()
    assert (result.header["sform_code"], result.header["qform_code"]) == (1, 0)
    np.testing.assert_array_equal(result.affine, mask.affine)
