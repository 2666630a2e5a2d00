import nibabel as nib
import numpy as np
import pandas as pd
import pytest

import neuro
from neuro import Atlas
from tests.neuro.helpers import make_image, make_label_table
from tests.neuro.surfaces import KEYS, NAMES, make_dlabel, make_dtseries, save_image

SEVEN = [f"7Networks_{name}" for name in ("LH_Vis_1", "RH_Vis_1", "LH_Cont_1", "RH_Cont_1")]
SEVENTEEN = [f"17Networks_{side}H_{name}_1" for name in ("ContA", "VisCent") for side in "LR"]
SURFACE_NAMES = list(NAMES.values())[1:]


def make_named_dlabel(names):
    return make_dlabel(np.where(len(names) >= KEYS, KEYS, 0), dict(enumerate(["???", *names])))


def make_label_volume(left_to_right):
    affine = nib.affines.from_matvec(10 * np.eye(3), [-25, 0, 0])
    return make_image(np.array(left_to_right, np.int16).reshape(-1, 1, 1), affine)


@pytest.mark.parametrize(("surface", "table"), [(SEVENTEEN, SEVEN), (SEVEN, SEVENTEEN)])
def test_from_files_rejects_contradicting_names(surface, table):
    with pytest.raises(ValueError, match="contradict each other for 4 of 4"):
        Atlas.from_files(make_named_dlabel(surface), make_label_table(table))
    crosswalk = make_label_table(table, other=surface[2:] + surface[:2])
    atlas = Atlas.from_files(make_named_dlabel(surface), crosswalk)
    assert atlas.surface.left.tolist() == [2, 2, -1, 0, -1, -1]


def test_from_files_rejects_real_schaefer_table_of_other_order(real_data):
    labels = real_data / "surface" / "Schaefer2018_100Parcels_7Networks_order.dlabel.nii"
    table = pd.read_table(real_data / "xcp_d" / "atlas-4S156Parcels_dseg.tsv")[:100]
    other = pd.DataFrame({"id": table["index_17network"], "name": table["label_17network"]})
    with pytest.raises(ValueError, match="contradict each other for 100 of 100"):
        Atlas.from_files(labels, other)
    regions = Atlas.from_files(labels, table[["index", "label"]]).regions
    assert regions["network"].tolist() == table["network_label"].tolist()


def test_from_files_rejects_table_of_finer_resolution():
    finer = [f"{name[:-1]}{number}" for name in SEVEN for number in (1, 2)]
    with pytest.raises(ValueError, match="two resolutions"):
        Atlas.from_files(make_named_dlabel(SEVEN), make_label_table(finer))


def test_from_files_compares_schaefer_volume_name(tmp_path):
    path = save_image(make_label_volume([1, 3, 0, 2, 4]), tmp_path / "S_17Networks_order.nii")
    with pytest.raises(ValueError, match=r"17Networks_order\.nii.*named for 7 networks"):
        Atlas.from_files(path, make_label_table(SEVEN))
    regions = Atlas.from_files(path, make_label_table(SEVENTEEN)).regions
    assert regions["network"].tolist() == ["ContA", "ContA", "VisCent", "VisCent"]


@pytest.mark.parametrize(
    ("surface", "table"),
    [
        ([f"Parcel_{label}" for label in range(1, 5)], list("abcd")),
        (SEVEN, [f"ROI {label}" for label in range(1, 5)]),
        (SEVEN, [name.removeprefix("7Networks_") for name in SEVEN]),
        (SURFACE_NAMES[:4], ["Left Front area", "Right Front area", "Left Back", "Right Back"]),
    ],
)
def test_from_files_joins_consistent_names_by_id(surface, table):
    atlas = Atlas.from_files(make_named_dlabel(surface), make_label_table(table))
    assert atlas.regions["name"].tolist() == table
    assert atlas.surface.left.tolist() == [0, 0, -1, 2, -1, -1]
    values = pd.Series([1, 2, 3, 4], index=surface)[::-1]
    assert neuro.RegionSpace(atlas).map(values).values.tolist() == [1, 2, 3, 4]


def test_atlas_keeps_surface_names_and_networks():
    dlabel, networks = make_named_dlabel(SEVEN), ["Vis", "Vis", "Cont", "Cont"]
    regions = Atlas(None, make_label_volume([1, 3, 5, 2, 4]), surface=dlabel).regions
    assert regions["name"].tolist() == [*SEVEN, "5"]
    assert regions["network"].tolist() == [*networks, "Unassigned"]
    for table in (make_label_table(SEVEN), pd.DataFrame({"id": [1, 2, 3, 4], "lobe": "a"})):
        regions = Atlas.from_files(dlabel, table).regions
        assert regions[["name", "network"]].T.to_numpy().tolist() == [SEVEN, networks]
    own = Atlas.from_files(dlabel, make_label_table(SEVEN, network=list("abcd")))
    assert own.regions["network"].tolist() == list("abcd")
    with pytest.raises(ValueError, match="other hemisphere"):
        Atlas(None, make_label_volume([2, 4, 0, 1, 3]), surface=dlabel)


@pytest.mark.parametrize("title", ["id", "ROI", "Label ID"])
def test_map_rejects_id_column_that_only_counts(title):
    space = neuro.RegionSpace(neuro.brainnetome().subset(range(1, 211, 2)))
    table = pd.DataFrame({title: range(1, 106), "importance": np.arange(105)})
    for argument in (table, table.set_index(title), table.set_index(title)["importance"]):
        with pytest.raises(ValueError, match="has the ids 1 to 105, and the atlas has 1, 3, 5"):
            space.map(argument)
    table[title] = range(1, 211, 2)
    assert space.map(table[::-1]).values.tolist() == list(range(105))


@pytest.mark.parametrize("seed", range(20))
def test_reordering_named_input_changes_nothing_or_is_rejected(seed):
    """Renumber the surface and the table independently, and shuffle the table and the map."""
    rng = np.random.default_rng(seed)
    surface_ids, table_ids = (rng.permutation(5) + 1 for _ in range(2))
    dlabel = make_dlabel(
        np.append(0, surface_ids)[KEYS],
        {0: "???"} | dict(zip(surface_ids.tolist(), SURFACE_NAMES, strict=True)),
    )
    scan = make_dtseries(KEYS[None].astype(np.float32))  # each region's signal identifies it
    for name_format in ("{}", "{}_ROI", "ctx-{}", "Area {}"):
        names = [name_format.format(name) for name in SURFACE_NAMES]
        table = make_label_table(names, table_ids.tolist()).sample(frac=1, random_state=seed)
        try:
            atlas = Atlas.from_files(dlabel, table.sample(frac=1, random_state=seed, axis=1))
        except ValueError:
            assert name_format != "{}"
            assert (surface_ids != table_ids).any()
            continue
        values = pd.Series(range(1, 6), index=names).sample(frac=1, random_state=seed)
        assert (
            neuro.RegionSpace(atlas).map(values).values.tolist() == atlas.extract(scan)[0].tolist()
        )
