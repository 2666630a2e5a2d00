import io
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import neuro
from neuro import Atlas, EdgeSpace, RegionSpace
from tests.neuro.helpers import (
    ORDERS,
    make_label_table,
    make_line_image,
    make_noise,
    make_symmetric_matrix,
)

SEEDS = range(3)


@pytest.fixture
def mixed_atlas():
    return neuro.brainnetome().subset([1, 2, 3, 4, 106, 155, 156, 211])


def shuffle_labeled(labeled, seed, axis=0):
    return labeled.sample(frac=1, random_state=seed, axis=axis)


def round_trip_csv(frame):
    return pd.read_csv(io.StringIO(frame.to_csv(index=False)))


def test_map_aligns_regions_by_name_or_id(small_atlas):
    space = RegionSpace(small_atlas)
    by_name = pd.Series([1, 3, 2, 4], index=["A8m_L", "A8dl_L", "A8m_R", "A8dl_R"])
    by_id = by_name.set_axis([1, 3, 2, 4])
    regions = space.map(by_name).regions().sort_values("name")
    long = by_name.rename_axis("name").reset_index(name="importance")
    for argument in (
        by_name,
        by_id,
        by_name.to_frame(),
        by_name.to_frame().T,
        regions,
        regions.reset_index(),
        long,
    ):
        assert space.map(argument).values.tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["A8m_L", "A8m_R", "A8dl_L", "a8dl_r"], "a8dl_r; missing: A8dl_R"),
        (["A8m_L", "A8m_R", "A8dl_L", "A8dl_L"], "repeated: A8dl_L"),
        (["w", "x", "y", "z"], "to_numpy"),
        ([3, 0, 2, 1], "to_numpy"),
    ],
)
def test_map_rejects_unmatched_labels(small_atlas, labels, message):
    with pytest.raises(ValueError, match=message):
        RegionSpace(small_atlas).map(pd.Series([1, 2, 3, 4], index=labels))


@pytest.mark.parametrize("order", ORDERS)
def test_map_aligns_labeled_edges(small_atlas, order):
    space, matrix, names = (
        EdgeSpace(small_atlas, order),
        make_symmetric_matrix(4) * (1 - np.eye(4)),
        small_atlas.regions["name"],
    )
    frame = pd.DataFrame(matrix, index=names, columns=names).iloc[[2, 0, 3, 1], ::-1]
    edges = space.map(frame).edges()
    pairs = edges.set_index(["target_name", "source_name"])["importance"]
    for argument in (frame, edges, pairs, space.vectorize(frame)):
        np.testing.assert_array_equal(space.map(argument).matrix(), matrix)
    with pytest.raises(ValueError, match="each of the 6 edges once"):
        space.map(edges.head(3))


@pytest.mark.parametrize("seed", SEEDS)
def test_map_ignores_region_table_order(mixed_atlas, seed):
    space = RegionSpace(mixed_atlas)
    brain = space.map(make_noise(space, seed))
    regions = shuffle_labeled(brain.regions(), seed)
    flat = regions.reset_index()
    ranked = shuffle_labeled(brain.ranked_blocks("region"), seed)
    for argument in (
        regions,
        regions["importance"],
        regions.set_index(["lobe", "name"])["importance"],
        regions.set_index("name")["importance"].to_dict(),
        SimpleNamespace(importance=regions.set_index("name")["importance"]),
        SimpleNamespace(
            values=flat["importance"].to_numpy(), base_values=0, feature_names=list(flat["name"])
        ),
        shuffle_labeled(flat, seed, axis=1),
        round_trip_csv(flat),
        flat[["id", "importance"]],
        flat[["code", "importance"]],
        flat[["name", "importance"]].set_axis(["region", "importance"], axis=1),
        flat[["name", "importance"]].set_axis(["Area", "value"], axis=1),
        flat[["name", "importance"]].set_axis(range(1, 9)).assign(rank=range(1, 9)),
        shuffle_labeled(brain.blocks("region"), seed),
        ranked,
        ranked["importance"],
        ranked.reset_index(drop=True),
    ):
        np.testing.assert_allclose(space.map(argument).values, brain.values)


@pytest.mark.parametrize("order", [*ORDERS, "directed"])
@pytest.mark.parametrize("diagonal", [False, True])
@pytest.mark.parametrize("seed", SEEDS)
def test_map_ignores_edge_table_order(mixed_atlas, order, diagonal, seed):
    space = EdgeSpace(mixed_atlas, order, diagonal)
    brain = space.map(make_noise(space, seed))
    edges = shuffle_labeled(brain.edges(), seed)
    flat = edges.reset_index(drop=True)
    named = flat[["source_name", "target_name", "importance"]]
    square = pd.DataFrame(brain.matrix(), mixed_atlas.regions["name"], mixed_atlas.regions["name"])
    square = shuffle_labeled(shuffle_labeled(square, seed), seed + 9, axis=1)
    for argument in (
        edges,
        edges["importance"],
        edges["importance"].swaplevel(),
        edges["importance"].to_frame().T,
        edges.reset_index(),
        shuffle_labeled(flat, seed, axis=1),
        round_trip_csv(edges),
        flat[["target", "source", "importance"]],
        named.set_axis(["roi_a", "roi_b", "weight"], axis=1),
        named["importance"].set_axis(named["source_name"] + "_" + named["target_name"]),
        named["importance"].set_axis(edges.index.to_flat_index()),
        square,
        square.stack(),
        square.reset_index(),
        brain.blocks("region", "signed"),
        shuffle_labeled(brain.ranked_blocks("region", "signed"), seed)["importance"],
    ):
        np.testing.assert_allclose(space.map(argument).matrix(), brain.matrix())


def test_tables_have_unique_label_index():
    atlas = Atlas(make_label_table(["Caudate", "Caudate", "V1", "V2"], lobe=list("aabb")))
    space = EdgeSpace(atlas, "tril")
    first, second = (space.map(make_noise(space, seed)) for seed in (0, 1))
    for tabulate in (
        lambda brain: brain.edges(),
        lambda brain: brain.regions(),
        lambda brain: brain.blocks("region"),
        lambda brain: brain.ranked_blocks("region"),
        lambda brain: brain.ranked_blocks("lobe"),
    ):
        assert tabulate(first).index.is_unique
        assert set(tabulate(first).index) == set(tabulate(second).index)
    edges, blocks = first.edges().sort_values("source"), first.ranked_blocks("lobe")
    assert edges["importance"][2, 4] == first.matrix()[1, 3]
    assert blocks["importance"]["a", "b"] == first.blocks("lobe").loc["a", "b"]
    np.testing.assert_array_equal(space.map(edges).values, first.values)
    regions = RegionSpace(atlas).map([1, 2, 3, 4])
    for argument in (regions.blocks("region")[::-1], regions.regions()[::-1]):
        assert regions.space.map(argument).values.tolist() == [1, 2, 3, 4]


def test_sorted_tables_align_by_index():
    space = EdgeSpace(neuro.brainnetome(), "tril")
    first, second = (space.map(abs(make_noise(space, seed))) for seed in (0, 1))
    assert abs(first.edges()["importance"].corr(second.edges()["importance"])) < 0.05
    assert abs(first.ranked_blocks()["score"].corr(second.ranked_blocks()["score"])) < 0.3


@pytest.mark.parametrize("seed", SEEDS)
def test_region_space_aligns_shuffled_columns(mixed_atlas, seed):
    signals = np.random.default_rng(seed).normal(size=(9, 8))
    frame = pd.DataFrame(signals, columns=mixed_atlas.regions["name"])
    permuted = shuffle_labeled(frame, seed, axis=1)
    regions, edges = RegionSpace(mixed_atlas), EdgeSpace(mixed_atlas, "tril")
    regions.check(frame)
    with pytest.raises(ValueError, match=r"not in this space's order.*space\.reorder"):
        regions.check(permuted)
    assert regions.reorder(permuted).equals(frame)
    assert regions.map(permuted.iloc[0]).values.tolist() == signals[0].tolist()
    assert (
        regions.feature_mask(permuted, "lobe").to_dict()
        == regions.feature_mask(frame, "lobe").to_dict()
    )
    expected = edges.connectivity(signals)
    for row in (
        edges.connectivity(permuted),
        edges.vectorize(shuffle_labeled(permuted.corr(), seed + 9)),
        edges.vectorize(round_trip_csv(permuted.corr())),
        edges.vectorize(round_trip_csv(permuted.corr().reset_index())),
    ):
        np.testing.assert_allclose(row, expected)


@pytest.mark.parametrize("order", ORDERS)
def test_edge_space_aligns_shuffled_columns(mixed_atlas, order):
    space = EdgeSpace(mixed_atlas, order)
    names = mixed_atlas.regions["name"].to_numpy()
    endpoints = {"tril": np.tril_indices(8, -1), "triu": np.triu_indices(8, 1)}
    first, second = endpoints.get(order, np.indices((8, 8)).reshape(2, -1))
    columns = pd.MultiIndex.from_arrays([names[first], names[second]])
    frame = pd.DataFrame([make_symmetric_matrix(8)[first, second]], columns=columns)
    permuted = shuffle_labeled(frame, 0, axis=1)
    space.check(frame)
    with pytest.raises(ValueError, match="not in this space's order"):
        space.check(permuted)
    assert space.reorder(permuted).equals(frame)
    np.testing.assert_allclose(space.map(permuted).values, space.map(frame.to_numpy()).values)
    mask = space.feature_mask(permuted, "lobe")
    assert mask[columns].tolist() == space.feature_mask(frame.to_numpy(), "lobe").tolist()
    assert space.feature_mask(permuted).groupby(lambda pair: frozenset(pair)).nunique().max() == 1


def test_map_aligns_workbench_names():
    cortex = neuro.brainnetome().subset(range(1, 211))
    regions = cortex.regions.sort_values("hemisphere", kind="stable")
    values = pd.Series(regions.index, index=regions["hemisphere"] + "_" + regions["name"])
    assert RegionSpace(cortex).map(values).values.tolist() == list(range(1, 211))
    with pytest.raises(ValueError, match=r"missing: mAmyg_L.*atlas\.subset"):
        RegionSpace(neuro.brainnetome()).map(values)


def test_map_aligns_published_brainnetome_names(real_data):
    nib = pytest.importorskip("nibabel")
    series = nib.load(real_data / "pipelines" / "brainnetome_by_workbench.ptseries.nii")
    names = series.header.get_axis(1).name
    space = RegionSpace(neuro.brainnetome().subset(range(1, 211)))
    ids = [*range(1, 211, 2), *range(2, 211, 2)]
    assert space.map(pd.Series(ids, index=names)).values.tolist() == list(range(1, 211))
    pytest.importorskip("openpyxl")
    sheet = pd.read_excel(real_data / "brainnetome" / "BNA_subregions.xlsx")
    codes = sheet["Left and Right Hemisphere"]
    sides = [sheet[f"Label ID.{side}"].set_axis(codes.str.replace("L(R)", side)) for side in "LR"]
    brain = RegionSpace(neuro.brainnetome()).map(pd.concat(sides))
    assert brain.values.tolist() == list(range(1, 247))


@pytest.mark.parametrize(
    "labels",
    [
        ["R_a.b", "L_c", "L_a.b"],
        ["ctx-rh-a/b", "ctx-lh-c", "ctx-lh-a/b"],
        ["R_a/b_ROI", "L_c_ROI", "L_a/b_ROI"],
        ["two", "three", "One"],
    ],
)
def test_map_aligns_aliases_and_unique_columns(labels):
    atlas = Atlas(
        make_label_table(["a/b", "a/b", "c"], hemi=list("LRL"), long=["One", "Two", "Three"])
    )
    assert RegionSpace(atlas).map(pd.Series([2, 3, 1], index=labels)).values.tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    "argument",
    [
        pd.Series(range(4), index=["Precentral_L", "Precentral_R", "Insula_L", "Insula_R"]),
        pd.Series(range(4), index=["V4", "V1", "V7", "V2"]),
        pd.Series(range(4), index=[2001, 2002, 2101, 2102]),
        pd.DataFrame({"area": ["Insula", "V1", "Pons", "V2"], "importance": range(4)}),
        pd.DataFrame({"x": [7.0, -5, 3, 2], "y": 0.5, "z": 0.5, "importance": range(4)}),
        pd.DataFrame({"cell": [3, 1, 2, 4], "importance": range(4)}),
        pd.DataFrame({"id": [1, 2, 3, 4], "roi": [3, 1, 2, 4], "importance": range(4)}),
        pd.DataFrame(
            {"id": [1, 2, 3, 4], "name": ["A8m_R", "A8m_L", "A8dl_L", "?"], "importance": range(4)}
        ),
    ],
)
def test_map_never_drops_unmatched_names(small_atlas, argument):
    for space in (RegionSpace(small_atlas), neuro.VoxelSpace(make_line_image([1] * 4))):
        if "id" in argument and space.atlas is None:
            continue  # these ids are sequential
        with pytest.raises(ValueError, match="importance") as error:
            space.map(argument)
        assert "to_numpy" not in str(error.value)


def test_map_rejects_ambiguous_labels(small_atlas):
    small_atlas.regions["own"], small_atlas.regions["twin"] = list("PQST"), list("QPTS")
    with pytest.raises(ValueError, match="several columns"):
        RegionSpace(small_atlas).map(pd.Series(range(4), index=list("PQST")))
    numbered = pd.DataFrame(
        make_symmetric_matrix(4), range(1, 5), small_atlas.regions["name"][::-1]
    )
    with pytest.raises(ValueError, match=r"frame\.index = frame\.columns"):
        EdgeSpace(small_atlas, "tril").map(numbered)
    with pytest.raises(ValueError, match="several columns of numbers"):
        RegionSpace(small_atlas).map(small_atlas.regions[["name", "x", "y"]])


@pytest.mark.parametrize("order", ["regions", "tril", "matrix", "directed"])
@pytest.mark.parametrize("by", ["gyrus", "network", "hemisphere", ["lobe", "hemisphere"]])
def test_map_ignores_block_table_order(mixed_atlas, order, by):
    space = RegionSpace(mixed_atlas) if order == "regions" else EdgeSpace(mixed_atlas, order)
    brain = space.map(make_noise(space))
    blocks, ranked = (
        brain.blocks(by, "signed"),
        shuffle_labeled(brain.ranked_blocks(by, "signed"), 0),
    )
    for argument in (
        shuffle_labeled(blocks, 0),
        ranked,
        ranked["importance"],
        round_trip_csv(ranked),
    ):
        np.testing.assert_allclose(space.map(argument).blocks(by, "signed"), blocks)
    with pytest.raises(ValueError, match="importance"):
        space.map(ranked[1:])


def test_map_expands_blocks_to_labeled_voxels():
    atlas = Atlas.from_files(
        make_line_image([1, 0, 2, 3]), make_label_table("ABC", lobe=list("aba"))
    )
    brain = neuro.VoxelSpace(make_line_image([1] * 4), atlas).map(pd.Series({"b": 5, "a": 2}))
    assert brain.values.tolist() == [2, 0, 5, 2]


@pytest.mark.parametrize("names", [["V1_L", "V1_R"], ["Left V1", "Right V1"], ["lV1", "rV1"]])
def test_map_aligns_any_hemisphere_marker(names):
    space = RegionSpace(Atlas(make_label_table(names)))
    assert space.map({"ctx-rh-V1": 2, "ctx-lh-V1": 1}).values.tolist() == [1, 2]
