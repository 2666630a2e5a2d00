import unicodedata
from pathlib import Path

import nilearn
import numpy as np
import pandas as pd
import pytest

import neuro
from neuro import Atlas, EdgeSpace, RegionSpace
from tests.neuro.helpers import make_label_table, make_line_image

NAMES = {1: "Area 4", 2: "NA", 10: "Précunéus, dorsal"}
CLEAN = "index\tname\n1\tArea 4\n2\tNA\n10\tPrécunéus, dorsal\n"
CSV = 'index,name\n1,Area 4\n2,NA\n10,"Précunéus, dorsal"\n'
TABLE_VARIANTS = {
    "clean": CLEAN,
    "label": CLEAN.replace("name", "label"),
    "capitals": CLEAN.replace("index\tname", " Label ID \tNAME"),
    "numeric label": CLEAN.replace("index", "Label"),
    "bom": "\ufeff" + CLEAN,
    "accents apart": unicodedata.normalize("NFD", CLEAN),
    "untitled notes": CSV.replace("\n", ",\n").replace("NA,", "NA,check"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "commas": CSV,
    "semicolons": CLEAN.replace("\t", ";"),
    "excel hint": "sep=;\n" + CLEAN.replace("\t", ";"),
    "shuffled": "name\tindex\nPrécunéus, dorsal\t10\nArea 4\t1\nNA\t2\n",
    "background": CLEAN + "0\tBackground\n",
    "title and blanks": "Atlas, version 2\n\n" + CLEAN + "\t\n\n",
    "empty columns": CSV.replace("\n", ",,\n"),
    "float ids": CLEAN.replace("1\t", "1.0\t"),
    "pandas index": ',index,name\n0,1,Area 4\n1,2,NA\n2,10,"Précunéus, dorsal"\n',
    "no header": CLEAN.split("\n", 1)[1],
    "no header, commas": CSV.split("\n", 1)[1],
    "no header, spaces": "1 Area 4\n2 NA\n10 Précunéus, dorsal\n",
    "no header, more text": "1;Area 4;a\n2;NA;b\n10;Précunéus, dorsal;b\n",
    "freesurfer": "#No. Label Name: R G B A\n0  Unknown 0 0 0 0\n1  Area 4 1 2 3 0\n"
    "2\tNA   9 9 9 0\n10 Précunéus, dorsal 5 5 5 0\n",
    "quotes in comments": '# the "aseg", and "more\n1 Area 4\n2 NA\n10 Précunéus, dorsal\n',
    "workbench": "Area 4\n1 9 0 0 255\nNA\n2 0 9 0 255\nPrécunéus, dorsal\n10 0 0 9 255\n",
    "tab, then spaces": "1\tArea 4 1 2 3 0\n2\tNA 9 9 9 0\n10\tPrécunéus, dorsal 5 5 5 0\n",
    "number": CLEAN.replace("index", "number"),
    "joined words": CLEAN.replace("index\tname", "ROIid\tregionName"),
    "title, no header": "My atlas\n1 Area 4\n2 NA\n10 Précunéus, dorsal\n",
    "itk-snap": '# IDX R G B A VIS MSH LABEL\n 0 0 0 0 0 0 0 "Clear Label"\n'
    ' 1 255 0 0 1 1 1 "Area 4"\n 2 0 9 0 1 1 1 "NA"\n 10 0 0 9 1 1 1 "Précunéus, dorsal"\n',
}


def load_regions(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "labels.txt"
    path.write_bytes(text.encode(encoding))
    return Atlas(path).regions


@pytest.mark.parametrize("variant", TABLE_VARIANTS)
def test_atlas_reads_text_table_variants(variant, tmp_path):
    regions = load_regions(tmp_path, TABLE_VARIANTS[variant])
    assert list(regions["name"].items()) == list(NAMES.items())
    assert list(regions.columns) == ["name", "hemisphere", "x", "y", "z"]


def test_atlas_reads_workbooks_and_frames(tmp_path):
    pytest.importorskip("openpyxl")
    frame = pd.DataFrame({"ID": list(NAMES), "Name": list(NAMES.values())})
    with pd.ExcelWriter(tmp_path / "labels.xlsx") as workbook:
        pd.DataFrame(["Notes"]).to_excel(workbook, sheet_name="About")
        frame.to_excel(workbook, sheet_name="Labels", index=False, startrow=2, startcol=1)
    for source in (tmp_path / "labels.xlsx", frame, frame.set_index("ID"), Atlas(frame).regions):
        assert Atlas(source).regions["name"].to_dict() == NAMES


def test_atlas_keeps_numbers_in_names(tmp_path):
    assert list(load_regions(tmp_path, "1 Network 1\n2 Network 2\n")["name"]) == [
        "Network 1",
        "Network 2",
    ]
    assert list(load_regions(tmp_path, "id,name\n1,007\n2,1e5\n")["name"]) == ["007", "1e5"]


def test_atlas_reads_groupings_and_centroids(tmp_path):
    regions = load_regions(
        tmp_path, "id;name;Lobe;hemi;x;y;z\n1;A;Frontal;left;-4,5;1;2\n2;B;;RH;4;1;2\n"
    )
    assert regions["lobe"].tolist() == ["Frontal", "Unassigned"]
    assert regions["hemisphere"].tolist() == ["L", "R"]
    assert regions["x"].tolist() == [-4.5, 4]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "starts with nothing"),
        ("Precentral_L\nPrecentral_R\n", "column of label ids"),
        ("name,lobe\nA,Frontal\n", "column of label ids"),
        ("Nummer;Bezeichnung\n1;A\n2;B\n", "column of label ids"),
        (",name\n0,A\n1,B\n", "column of label ids"),
        ("index,name\n1,A\n1,B\n", "ids 1 more than once"),
        ("index,name\n1,A\n2,B\n3,C\nTotal,3\n", "Line 5 of table has 'Total'"),
        ("index;name\n1;A\n2.001;B\n", "Line 3 of table has '2.001'"),
        ("index,name\n1,A\n2,Area 4, upper limb\n", "Line 3 of table has more cells"),
        ("index,id,name\n0,1,A\n1,2,B\n", "could each be the label ids"),
        ("index,name,name\n1,A,B\n", "duplicate column names"),
        ('index,name\n1,"A\n2,"B\n3,C\n', "expected after"),
        ("index,name\n", "no regions below"),
        ("index,abbreviation,x,y,z\n1,A,1,2,3\n", "no column of names"),
        ("1,A\nindex,name\n2,B\n", "Line 1 of table has a label id, but precedes the header"),
        ("1,,2001\n2,,2002\n", "only numbers"),
        ("1,4,-9,2\n2,7,9,3\n", "only numbers"),
        ("1 A 1\n2 B 2 checked\n3 C 3\n", "Line 2 of table has text where"),
        (",A\n2,B\n3,C\n", "Line 1 of table has ''"),
        ("\tA\t1\n1\tB\t2\n3\tC\t3\n", "Line 1 of table has ''"),
        (" A 1\n2 B 2\n3 C 3\n", "Line 1 of table has 'A'"),
        ("#DIV/0! A 1\n2 B 2\n3 C 3\n", "#DIV/0!"),
        ("#DIV/0!,A,checked\n1,B\n3,C\n", "Line 1 of table has '#DIV/0!'"),
        ("1,A\n#N/A,B\n3,C\n", "Line 2 of table has '#N/A'"),
        ("index,name\n#REF!,A\n2,B\n3,C\n", "Line 2 of table has '#REF!'"),
        ("index,name,x,y,z\n1,A,inf,1,2\n", "id 1 has 'inf'"),
        ("index,name,hemisphere\n1,A_L,R\n", "contradicts"),
        ("index,name,x,y,z\n1,A,4 mm,1,2\n", "'4 mm'"),
    ],
)
def test_atlas_rejects_ambiguous_table(text, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load_regions(tmp_path, text)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_atlas_rejects_other_encodings(encoding, tmp_path):
    with pytest.raises(ValueError, match="CSV UTF-8"):
        load_regions(tmp_path, CLEAN, encoding)


def test_atlas_treats_id_0_as_background_conditionally():
    zero_based = pd.DataFrame({"name": ["V1", "V2", "V3"]}).reset_index()
    atlas = Atlas(zero_based)
    assert atlas.regions["name"].to_dict() == {0: "V1", 1: "V2", 2: "V3"}
    assert EdgeSpace(atlas, "tril").map([1, 0, 0]).edges(1)["source_name"].item() == "V1"
    assert list(Atlas(zero_based, make_line_image([0, 1, 2])).regions["name"]) == ["V2", "V3"]
    with pytest.raises(ValueError, match="lacks the ids 3"):
        Atlas(zero_based, make_line_image([1, 2, 3]))
    for name in ("Unknown", "???", "background", "Medial_Wall", ""):
        assert list(Atlas(zero_based.replace("V1", name)).regions.index) == [1, 2]
    with pytest.raises(ValueError, match="region with id 0"):
        _ = Atlas(zero_based.assign(x=[0, 20, 40], y=0, z=0)).with_spheres().volume


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("1 Caudate 7 8 9 0\n2 Caudate 1 8 9 0\n3 V1 5 5 5 0\n", ["Caudate", "Caudate", "V1"]),
        ("1 Caudate 1 8 9 0\n2 Caudate 2 8 9 0\n", ["Caudate", "Caudate"]),
        ("1 Caudate 7 8 1\n2 Caudate 6 8 2\n3 V1 5 5 5\n", ["Caudate", "Caudate", "V1"]),
        ("1 Caudate 7001\n2 Caudate 7002\n3 V1 5001\n", ["Caudate", "Caudate", "V1"]),
        ('1 1 0 0 1 1 1 "Caudate"\n2 2 0 0 1 1 1 "Caudate"\n', ["Caudate", "Caudate"]),
        ("1 Net 1 7 8 9 0\n2 Net 2 6 8 9 0\n", ["Net 1", "Net 2"]),
        ("1 Vis 1\n2 Vis 2\n3 Motor 1\n4 Limbic 1\n", ["Vis 1", "Vis 2", "Motor 1", "Limbic 1"]),
    ],
)
def test_atlas_accepts_duplicate_names(text, names, tmp_path):
    assert list(load_regions(tmp_path, text)["name"]) == names


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("delimiter", [" ", "\t", ","])
def test_irregular_line_changes_no_name(delimiter, seed, tmp_path):
    rng = np.random.default_rng(seed)
    names = ["Alpha_L", "Alpha_R", "Beta gyrus", "Gamma", "Delta"]
    column_count = rng.choice([1, 3, 4])
    rows = [[str(label), name, *[str(label)] * column_count] for label, name in enumerate(names, 1)]
    shortened, commented = rng.permutation(5)[:2]
    rows[shortened].pop()
    rows[commented].append(rng.choice(["# checked in 2019", "#ok", "// see 3"]))
    text = "".join(delimiter.join(rows[index]) + "\n" for index in rng.permutation(5))
    assert load_regions(tmp_path, text)["name"].tolist() == names


@pytest.mark.parametrize("titles", ["R,A,S", "MNI_x,MNI_y,MNI_z", "x (mm),y (mm),z (mm)"])
def test_atlas_reads_coordinate_titles(titles, tmp_path):
    regions = load_regions(tmp_path, f"ROI Label,{titles}\n7,-26,-34,-18\n")
    assert regions.loc[7].tolist() == ["7", "Unassigned", -26, -34, -18]


@pytest.mark.parametrize("name", ["power_2011", "dosenbach_2010"])
def test_atlas_reads_published_coordinate_tables(name):
    path = Path(nilearn.__file__).parent / "datasets" / "data" / f"{name}.csv"
    table = pd.read_csv(path)
    for source, expected in ((path, table), (table, table), (table[5:], table[5:])):
        actual = Atlas(source).regions[["x", "y", "z"]].reset_index()
        np.testing.assert_array_equal(actual, expected.iloc[:, :4])


def test_atlas_distinguishes_hex_colors_from_comments(tmp_path):
    text = "color\tindex\tname\n#ff0000\t1\tA\n# checked by eye\n#123456\t2\tB\nn/a\t3\tC\n"
    assert load_regions(tmp_path, text)["name"].to_dict() == {1: "A", 2: "B", 3: "C"}
    assert list(load_regions(tmp_path, "index,name,size\n1,A,5\n#2,B,6\n")["name"]) == ["A"]


@pytest.mark.parametrize("title", ["network_label", "Yeo 7network", "lobe name"])
def test_blocks_finds_default_grouping_column(title):
    atlas = Atlas(make_label_table("ABC", color=["red", "red", "blue"], **{title: ["a", "b", "b"]}))
    brain = RegionSpace(atlas).map([1, 2, 4])
    assert brain.blocks().to_dict() == {"a": 1, "b": 3}
    assert list(brain.ranked_blocks().index) == ["b", "a"]


@pytest.mark.parametrize("seed", range(3))
def test_atlas_ignores_row_and_column_order(seed, tmp_path):
    regions = neuro.brainnetome().regions
    permuted = regions.reset_index().sample(frac=1, random_state=seed)
    permuted = permuted.sample(frac=1, random_state=seed, axis=1)
    for loaded in (Atlas(permuted).regions, load_regions(tmp_path, permuted.to_csv(index=False))):
        pd.testing.assert_frame_equal(loaded[regions.columns], regions)
