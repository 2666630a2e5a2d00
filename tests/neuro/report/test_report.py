"""The content of the report of a study or a comparison, checked without a browser."""

import base64
import html
import io
import itertools
import json
import re

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from sklearn.linear_model import LogisticRegression

import neuro
from tests.neuro.helpers import (
    decode_array,
    get_figure_text,
    has_hue,
    make_image,
    make_label_table,
    make_level_table,
    make_line_image,
    make_noise,
    read_report_table,
)
from tests.neuro.studies import make_study
from tests.neuro.surfaces import make_grayordinates
from torch_bocsor import compare, confirm_model, cross_explain, from_estimator, load_study


@pytest.fixture(scope="module")
def scans():
    atlas = neuro.brainnetome().subset([1, 2, 21, 106, 211, 232])
    return neuro.simulate_connectomes(atlas, n_scans=120, n_edges=2, effect=0.4)


@pytest.fixture(scope="module")
def study(scans):
    levels = scans.space.get_levels("region", "lobe", "cluster")
    study = cross_explain(
        LogisticRegression(), scans.X, scans.y, n_permutations=99, levels=levels, n_jobs=1
    )
    study.compute_deletion_curves()
    return study


@pytest.fixture(scope="module")
def line_space():
    return neuro.RegionSpace(neuro.Atlas.from_files(make_line_image(range(1, 16))))


def read_viewers(page):
    return list(map(json.loads, re.findall(r'application/json">(.*?)</script>', page)))


def render_report(maps, directory, **options):
    return neuro.report(maps, directory / "r.html", **options).read_text(encoding="utf-8")


def extract_text(page):
    return " ".join(re.sub(r"<[^>]*>", " ", page[page.index("<main") :]).split())


def test_report_starts_with_study_summary(study, scans, tmp_path):
    page = render_report(study, tmp_path, space=scans.space)
    summary, rest = extract_text(page).split("Contents")
    assert f"balanced accuracy {study.metrics.estimate.iloc[0]:.2f}" in summary
    assert "chance&nbsp;0.50; p&nbsp;=&nbsp;0.01" in summary
    assert 'class="caution"' not in page
    auc = study.metrics.loc["auc"]
    assert f"AUC {auc.estimate:.2f} {auc.ci_low:.2f} to {auc.ci_high:.2f} 0.50" in summary
    assert re.findall('alt="Model performance: ([^"]*)', page) == [
        "Held-out predictions",
        "Deletion curves",
    ]
    assert study.describe()[:60] in rest
    assert not re.search("expected_bocsor|haufe", summary + rest)
    agreement = read_report_table(page, "Agreement").set_index("method")
    assert list(agreement) == ["ExpectedBoCSoR", "Haufe"]
    np.testing.assert_allclose(agreement, study.agreement())

    units = {None: "edges", "region": "regions", "lobe": "lobe blocks", "cluster": "clusters"}
    for (method, title), (level, unit) in itertools.product(study.titles.items(), units.items()):
        expected = neuro.make_findings_table(study, scans.space, method, level)
        assert re.search(rf" {len(expected)} of \d+ {unit}", summary)
        if len(expected):
            actual = read_report_table(page, f"{title} - Significant {unit}")
            assert actual["direction"].tolist() == expected["direction"].tolist()
            numbers = expected.select_dtypes("number")
            np.testing.assert_allclose(actual[numbers.columns], numbers)


def test_loaded_study_gives_same_report(study, scans, tmp_path):
    study.save(tmp_path / "study")
    expected = render_report(study, tmp_path, space=scans.space)
    is_same = render_report(load_study(tmp_path / "study"), tmp_path, space=scans.space) == expected
    assert is_same  # pytest's comparison of two pages would take minutes


@pytest.mark.parametrize("method", ["expected_bocsor", "haufe"])
def test_findings_of_study_are_planted_edges(study, scans, method):
    planted = scans.space.map(scans.truth).edges(2)["importance"]
    edges = neuro.make_findings_table(study, scans.space, method)
    expected = np.where(planted > 0, "higher in class 1", "lower in class 1")
    assert edges["direction"][planted.index].tolist() == expected.tolist()
    clusters = neuro.make_findings_table(study, scans.space, method, "cluster")
    endpoints = scans.space.atlas.regions["name"][np.ravel(planted.index.tolist())]
    assert set(endpoints) <= set(", ".join(clusters["regions"]).split(", "))


def test_report_of_confirmed_model_on_whole_volumes(tmp_path):
    mask = np.zeros((6, 5, 4), np.uint8)
    mask[1:, 1:, 1:] = 1
    space, labels = neuro.VoxelSpace(make_image(mask)), np.arange(80) % 2
    inputs = np.random.default_rng(0).normal(size=(80, *mask.shape)).astype(np.float32) * mask
    inputs[labels == 1, 1, 2, 1:] -= [2, 3, 2]

    def predict_logits(volumes):
        return -volumes[:, 1, 2, 1:].sum(1) - 3.5

    levels = space.get_levels("cluster", inputs=inputs)
    study = confirm_model(predict_logits, inputs, labels, n_permutations=99, levels=levels)
    page = render_report(study, tmp_path, space=space)
    for method, title in study.titles.items():
        clusters = read_report_table(page, f"{title} - Significant clusters")
        assert clusters[["x", "y", "z", "n_features", "direction"]].to_numpy().tolist() == [
            [1, 2, 2, 3, "lower in class 1"]
        ]
        table = study.tests[method].levels["cluster"][:1]
        image = space.map(table).to_nifti().get_fdata()
        assert np.argwhere(image).tolist() == [[1, 2, 1], [1, 2, 2], [1, 2, 3]]


def test_report_starts_with_caution_of_study(line_space, tmp_path):
    inputs, labels = np.random.default_rng(1).normal(size=(40, 15)), np.arange(40) % 2
    with pytest.warns(UserWarning, match="chance"):
        study = cross_explain(LogisticRegression(), inputs, labels, "haufe", cv=2, n_jobs=1)
    text = html.unescape(extract_text(render_report(study, tmp_path, space=line_space)))
    assert text.startswith(f"Brain maps {study.caution} Model performance")
    assert "Findings" not in text


def test_report_lists_every_finding_whatever_the_marks(line_space, tmp_path):
    effect = np.linspace(-0.8, -0.1, 15)
    study = make_study(effect, np.full(15, 0.01))
    page = render_report(study, tmp_path, space=line_space, top=3, significant=effect < -0.72)
    table = read_report_table(page, "Method - Significant regions")
    assert table["x"].tolist() == list(range(15))
    assert table["p_fwe"].tolist() == [0.01] * 15
    assert page.count("<td>lower in patient</td>") == 15
    assert read_report_table(page, "Method - Top regions")["p_fwe"].tolist() == [0.01] * 3
    (viewer,) = read_viewers(page)
    assert decode_array(viewer["significant"], "u1").sum() == 2
    np.testing.assert_allclose(decode_array(viewer["values"], "<f8")[1:], effect)


def test_report_marks_level_that_each_figure_draws(tmp_path, monkeypatch):
    table = make_label_table("ABCD", network=list("XXYY"), lobe=list("FFFG"))
    space = neuro.EdgeSpace(neuro.Atlas.from_files(make_line_image([1, 2, 3, 4]), table), "triu")
    levels = {
        "region": make_level_table("region", {"A": 1, "D": 2}, p_fwe=[0.5, 0.01]),
        "lobe": make_level_table("lobe", {"F - G": 1}),
        "network": make_level_table("network", {"X - Y": 1}),
        "cluster": make_level_table("cluster", {1: 1}, features=[np.array([1, 3])]),
        "own": make_level_table("own", {"set": 1}),
    }
    texts = []

    def record_text(figure, *arguments, **options):
        FigureCanvasAgg(figure)
        texts.append(get_figure_text(figure).replace("\n", " "))

    monkeypatch.setattr(neuro.PrintFigure, "savefig", record_text)
    page = render_report(make_study(-np.ones(6), np.ones(6), levels=levels), tmp_path, space=space)
    slices, blocks, circle, network_blocks, clusters, _ = texts
    assert "significant regions" in slices
    assert "significant lobe blocks" in blocks and "significant lobe blocks" in circle
    assert "significant network blocks" in network_blocks
    assert "significant clusters" in clusters
    assert all("higher in patient than in control" in text for text in texts[:-1])
    assert decode_array(read_viewers(page)[0]["significant"], "u1").tolist() == [0, 0, 0, 0, 1]
    assert "0 of 6 edges 1 of 2 regions" in extract_text(page)
    assert read_report_table(page, "Method - Significant own groups")["own"].tolist() == ["set"]


def test_report_summarizes_grayordinates_without_atlas(tmp_path):
    brain = neuro.GrayordinateSpace(make_grayordinates()).map(np.arange(11) - 6)
    page = render_report({"Map": brain}, tmp_path)
    rows = read_report_table(page, "Map - Top features")
    assert rows[["structure", "importance"]][1:4].to_numpy().tolist() == [
        ["cortex_left", -5],
        ["cortex_left", -4],
        ["thalamus_left", 4],
    ]
    assert "Cortex left vertex 1 −5" in extract_text(page)


def test_report_lists_every_cluster_of_significant_voxels(tmp_path):
    affine = np.array([[-2, 0, 0, 10], [0, 2, 0, -4], [0, 0, 3, 6], [0, 0, 0, 1.0]])
    space = neuro.VoxelSpace(make_image(np.ones((8, 5, 3), np.uint8), affine))
    values = np.zeros((8, 5, 3))
    values[7, 3, :], values[0, 0, 0], values[3, 0, 0] = [0.1, 0.2, 0.5], -0.2, 0.1
    study = make_study(values, np.where(values, 0.01, 1))
    page = render_report(study, tmp_path, space=space, top=1)
    peaks = read_report_table(page, "Method - Top peaks")
    assert peaks[["x", "y", "z", "size_mm3", "importance", "p_fwe"]].to_numpy().tolist() == [
        [-4, 2, 12, 36, 0.5, 0.01],
        [10, -4, 6, 12, -0.2, 0.01],
        [4, -4, 6, 12, 0.1, 0.01],
    ]
    assert "adjacent voxels that each have family-wise p ≤ 0.05" in page
    assert 'data-position="[-4.0, 2.0, 12.0]"' in page
    assert "strongest 1%" in render_report({"Map": values}, tmp_path, space=space)


def test_report_exports_rows_beyond_those_displayed(tmp_path):
    space = neuro.VoxelSpace(make_image(np.ones((13, 13, 13), np.uint8)))
    page = render_report(
        make_study(np.arange(1, 2198.0), np.full(2197, 0.01)), tmp_path, space=space
    )
    assert len(read_report_table(page, "Method - Significant voxels")) == 2197
    assert "The first 2,000 rows are shown, and the TSV has all 2,197." in page


def test_report_aligns_comparison_by_name(small_atlas, tmp_path):
    inputs = np.random.default_rng(0).normal(size=(80, 4))
    frame, labels = (
        pd.DataFrame(inputs, columns=small_atlas.regions["name"][::-1]),
        inputs[:, 0] > 0,
    )
    model = from_estimator(LogisticRegression().fit(frame, labels))
    comparison = compare(model, frame, labels, ["expected_bocsor", "haufe"])
    page = render_report(comparison, tmp_path, space=neuro.RegionSpace(small_atlas))
    assert read_report_table(page, "[Hh]aufe - Top features")["name"][0] == "A8dl_R"
    assert "Held-out" not in page
    with pytest.raises(TypeError, match="space=space"):
        neuro.report(comparison, tmp_path / "r.html")


def test_report_correlates_only_matching_features(small_atlas, tmp_path):
    lower, upper = (neuro.EdgeSpace(small_atlas, order) for order in ("tril", "triu"))
    first, second = make_noise(lower), make_noise(lower, 1)
    page = render_report({"A": lower.map(first), "B": second}, tmp_path, space=lower)
    assert read_report_table(page, "Agreement")["B"][0] == pytest.approx(
        np.corrcoef(first, second)[0, 1]
    )
    assert "Agreement" not in render_report(
        {"A": lower.map(first), "B": upper.map(second)}, tmp_path
    )


def test_report_applies_threshold_and_vmin(tmp_path):
    space = neuro.RegionSpace(
        neuro.Atlas.from_files(make_line_image([1, 2, 3]), make_label_table("ABC"))
    )
    maps = {"Plain": [1, 2, 4], "Cut": [1, 2, 4], "Raised": [1, 2, 4], "Signed": [-1, 2, 4]}
    page = render_report(
        maps, tmp_path, space=space, threshold={"Cut": 3}, vmin={"Raised": 2, "Signed": 2}
    )
    assert [(data["threshold"], data["low"]) for data in read_viewers(page)] == [
        (0, 0),
        (3, 0),
        (0, 2),
        (0, -4),
    ]

    def get_slice_colors(name):
        (encoded,) = re.findall(rf'alt="Slices: {name}" src="[^,]*,([^"]*)"', page)
        raster = plt.imread(io.BytesIO(base64.b64decode(encoded)))[:-160, :, :3]
        colors, counts = np.unique(raster[has_hue(raster)][::50], axis=0, return_counts=True)
        return {tuple(color) for color in colors[counts > 200]}

    whole, cut, raised = map(get_slice_colors, ("Plain", "Cut", "Raised"))
    assert (len(whole), len(cut)) == (3, 1)
    assert whole & raised == cut  # only the peak keeps its colour
