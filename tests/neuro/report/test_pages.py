"""The report and the viewer, in headless Chromium."""

import re
import shutil

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import neuro
from tests.neuro.helpers import (
    flip_image,
    make_image,
    make_label_table,
    make_level_table,
    make_line_image,
    make_noise,
    make_single_edge_map,
)
from tests.neuro.studies import make_study

MARKUP = "</script><img src=x onerror=alert(1)> & {{ 7 * 7 }}"


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        pytest.skip("Chromium is not installed")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=path)
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    """Yield an offline page that fails the test on any console message, error or request."""
    page, errors = browser.new_page(offline=True), []
    page.set_default_timeout(15_000)
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda error: errors.append(error))
    page.on(
        "request",
        lambda r: (
            r.url.startswith(("data:", "blob:")) or r.is_navigation_request() or errors.append(r)
        ),
    )
    yield page
    page.close()
    assert errors == []


def get_readout(viewer):
    return viewer.locator("output", has_text=" mm").inner_text().replace("−", "-")


def get_position(viewer):
    return np.array(re.findall(r"[xyz] = (-?[\d.]+)", get_readout(viewer)), float)


def click_canvas(canvas, x_fraction, y_fraction):
    box = canvas.bounding_box()
    canvas.click(position={"x": box["width"] * x_fraction, "y": box["height"] * y_fraction})


def get_color_at(canvas, x_fraction, y_fraction):
    read = """(canvas, [x, y]) => {
        const context = new OffscreenCanvas(1, 1).getContext("2d");
        context.drawImage(canvas, -Math.floor(canvas.width * x), -Math.floor(canvas.height * y));
        return [...context.getImageData(0, 0, 1, 1).data];
    }"""
    return canvas.evaluate(read, [x_fraction, y_fraction])[:3]


@pytest.fixture(scope="module")
def two_map_report(sphere_atlas, tmp_path_factory):
    space = neuro.EdgeSpace(neuro.brainnetome(flip_image(sphere_atlas.volume)), "triu")
    steps = neuro.RegionSpace(sphere_atlas).map(np.arange(1, 247))
    directory = tmp_path_factory.mktemp("report")
    maps = {"Planted": make_single_edge_map(space, value=2.45e-7), "Steps": steps}
    path = neuro.report(maps, directory / "r.html", threshold={"Steps": 100})
    assert [file.name for file in directory.iterdir()] == ["r.html"]
    return path.as_uri()


def test_viewers_share_one_position(page, two_map_report):
    page.goto(two_map_report)
    viewer, other = page.locator(".viewer").all()
    assert viewer.bounding_box()["y"] == other.bounding_box()["y"]
    assert re.search(r"A37mv_R .*fusiform.*: 1e-9$", get_readout(viewer))
    np.testing.assert_allclose(get_position(viewer), [31, -62, -14], atol=2)

    _, coronal, axial = viewer.locator("canvas").all()
    click_canvas(axial, 0.37, 0.42)
    for _ in range(3):
        coronal.press("ArrowDown")
    assert re.search(r"mAmyg_L .*: 1e-9$", get_readout(viewer))
    assert re.search(r"mAmyg_L .*: 211$", get_readout(other))
    np.testing.assert_allclose(get_position(viewer), [-19, -2, -20], atol=4)
    np.testing.assert_array_equal(get_position(viewer), get_position(other))
    assert get_color_at(axial, 0.385, 0.43) == [122, 0, 25]  # the top of the colour scale


def test_viewer_handles_hover_wheel_and_drag(page, two_map_report):
    page.goto(two_map_report)
    viewer, other = page.locator(".viewer").all()
    start = get_position(viewer)
    sagittal, _, axial = viewer.locator("canvas").all()
    box = axial.bounding_box()
    axial.hover(position={"x": 0.37 * box["width"], "y": 0.42 * box["height"]})
    np.testing.assert_allclose(get_position(viewer), [-19, -2, start[2]], atol=4)
    np.testing.assert_array_equal(get_position(other), start)

    scrolled = page.evaluate("scrollY")
    page.mouse.wheel(0, -100)
    other.locator("output", has_text=f"z = −{-start[2] - 2:.0f} mm").wait_for()
    assert page.evaluate("scrollY") == scrolled

    sagittal.hover()
    page.mouse.down()
    box = axial.bounding_box()
    page.mouse.move(box["x"] + 5, box["y"] + box["height"] / 2, steps=4)
    page.mouse.up()
    x, y, _ = get_position(other)
    assert x == start[0]  # which only another view could change
    assert y > 65  # the front edge of the sagittal view


def test_viewer_handles_table_click_and_slider(page, two_map_report):
    page.goto(two_map_report)
    viewer = page.locator(".viewer").last
    assert "A37mv_R" in get_readout(viewer)
    page.locator("#summary tbody").last.locator("td").last.click()  # the fifth row's value
    assert re.search(r"Otha_R .*: 242$", get_readout(viewer))
    page.locator("#summary button", has_text="mAmyg_L").click()
    assert re.search(r"mAmyg_L .*: 211$", get_readout(viewer))
    assert 0 <= viewer.bounding_box()["y"] < page.viewport_size["height"]

    axial, slider = viewer.locator("canvas").last, viewer.locator("input")
    assert viewer.locator(".threshold").inner_text() == "100"
    assert np.ptp(get_color_at(axial, 0.385, 0.43)) > 100
    slider.fill("180")
    assert viewer.locator(".threshold").inner_text() == "221"
    assert np.ptp(get_color_at(axial, 0.385, 0.43)) == 0


def test_focus_follows_table_row_to_viewer_and_back(page, two_map_report):
    page.goto(two_map_report)
    viewer = page.locator(".viewer").first
    get_readout(viewer)
    button = page.locator("#summary button", has_text="mAmyg_L")
    button.press("Enter")
    assert "mAmyg_L" in get_readout(viewer)
    start = get_position(viewer)
    page.keyboard.press("ArrowUp")
    np.testing.assert_array_equal(get_position(viewer) - start, [0, 0, 2])
    page.keyboard.press("Escape")
    assert button.evaluate("button => button === document.activeElement")


def test_study_report_links_findings_to_viewer(page, tmp_path):
    table = make_label_table([MARKUP, "B", "C"], network=[MARKUP, MARKUP, "=1+1"])
    space = neuro.EdgeSpace(neuro.Atlas.from_files(make_line_image([1, 2, 3]), table), "triu")
    blocks = space.get_levels("network")["network"].cat.categories
    levels = {
        "network": make_level_table("network", dict.fromkeys(blocks, 1)),
        "cluster": make_level_table("cluster", {1: 1}, features=[np.array([0, 1])]),
    }
    effect, p_fwe = np.array([0.2, 0.3, -0.5]), np.array([1, 1, 0.01])
    study = make_study(effect, p_fwe, classes=["a", MARKUP], levels=levels)
    study.caution = MARKUP
    page.goto(neuro.report(study, tmp_path / "r.html", space=space).as_uri())
    assert page.locator("#summary > :first-child").inner_text() == MARKUP
    get_readout(page)
    for link in page.locator("#summary li a").all():
        section = page.locator(link.get_attribute("href"))
        assert link.inner_text() in section.locator(".verdict").inner_text()
        assert section.locator("tbody tr").count() == int(link.inner_text().split()[0])
    assert page.locator("#section-1 td").nth(2).inner_text() == f"lower in {MARKUP}"
    page.locator("#section-1 button", has_text="C").click()
    assert get_readout(page).endswith("C: -0.1")
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_viewer_colors_zero_inside_mask(page):
    brain = neuro.VoxelSpace(make_line_image([1, 1, 1])).map([0, 0, 1])
    for threshold, expected in ((None, 253), (0, 204)):  # the lowest colour; the background
        page.set_content(neuro.view(brain, threshold=threshold).html)
        get_readout(page)
        assert get_color_at(page.locator("canvas").last, 0.1, 0.2) == [expected] * 3
        page.goto("about:blank")


def test_report_downloads_figures_and_tables(page, two_map_report):
    page.goto(two_map_report)

    def download_file(name):
        with page.expect_download() as saving:
            page.locator(f'a[download="{name}"]').click()
        assert saving.value.suggested_filename == name
        return saving.value.path()

    with download_file("Steps - Cortical surface.png").open("rb") as file:
        assert plt.imread(file).shape[1] == 3.5 * 300
    (edge,) = pd.read_csv(download_file("Planted - Top edges.tsv"), sep="\t").itertuples()
    assert (edge.source_name, edge.target_name, edge.importance) == ("A37mv_R", "mAmyg_L", 2.45e-7)
    assert (edge.target_x, edge.target_z) == pytest.approx((-19, -20), abs=1)
    for ranked in page.locator(".cards table").all():
        key = ranked.locator("th[aria-sort=descending]").evaluate("th => th.cellIndex")
        texts = ranked.locator(f"td:nth-child({key + 1})").all_inner_texts()
        values = [abs(float(text.replace("−", "-"))) for text in texts]
        assert values == sorted(values, reverse=True)


def test_report_fits_phone_and_a4(page, tmp_path):
    space = neuro.RegionSpace(
        neuro.Atlas.from_files(make_line_image([1, 2, 3]), make_label_table(["A" * 60, "B", "C"]))
    )
    maps = {f"integrated_gradients_{n}": space.map(make_noise(space, n)) for n in range(5)}
    page.goto(neuro.report(maps, tmp_path / "r.html").as_uri())
    for width in (390, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        cards = "all => all.map(card => [card.clientWidth, card.scrollWidth])"
        sizes = np.array(page.eval_on_selector_all(".card", cards))
        assert sizes.min() >= 350
        np.testing.assert_array_equal(*sizes.T)
    for link in page.locator("nav a").all():
        assert (
            page.locator(link.get_attribute("href")).locator("h2").inner_text() == link.inner_text()
        )

    page.emulate_media(media="print")
    page.set_viewport_size({"width": 688, "height": 1000})  # A4, within its margins
    assert page.evaluate("document.documentElement.scrollWidth") <= 688
    assert not page.locator("input:visible, a:visible").count()
    page.pdf(path=tmp_path / "r.pdf", prefer_css_page_size=True)
    boxes = set(re.findall(rb"/MediaBox \[0 0 (\d+)\S* (\d+)", (tmp_path / "r.pdf").read_bytes()))
    np.testing.assert_allclose(np.array(list(boxes), int), [[595, 842]], atol=1.5)


def test_report_escapes_user_text(page, tmp_path):
    atlas = neuro.Atlas.from_files(make_line_image([1, 2, 3]), make_label_table([MARKUP, "B", "C"]))
    brain = neuro.EdgeSpace(atlas, "tril").map([3, 2, 1])
    page.goto(neuro.report({MARKUP: brain}, tmp_path / "r.html", title=MARKUP).as_uri())
    for selector in ("h1", "h3", "td button", "dt"):
        assert page.locator(selector).first.inner_text() == MARKUP
    assert get_readout(page).endswith(f"{MARKUP}: 2.5")


def test_viewer_works_in_notebook_iframe(page):
    atlas = neuro.Atlas.from_files(make_line_image([1, 0, 2]), make_label_table("AB"))
    viewer = neuro.view(
        neuro.VoxelSpace(make_line_image([1, 1, 1]), atlas).map([1, 2, -3]), title=MARKUP
    )
    page.set_content(viewer._repr_html_())
    frame = page.frame_locator("iframe")
    assert get_readout(frame) == "x = 2, y = 0, z = 0 mm\nB: -3"
    click_canvas(frame.locator("canvas").last, 0.5, 0.5)
    assert get_readout(frame) == "x = 1, y = 0, z = 0 mm\nValue: 2"
    assert frame.locator("h2").inner_text() == MARKUP


@pytest.mark.parametrize("shape", [(20, 40, 1), (40, 20, 1), (30, 36, 30)])
def test_viewer_fits_its_frame(page, shape):
    space = neuro.VoxelSpace(make_image(np.ones(shape, np.uint8)))
    values = make_noise(space)
    viewer = neuro.view(space.map(values), title="A title " * 30, significant=values > 2)
    for width in (390, 1100):
        page.set_viewport_size({"width": width, "height": 800})
        page.set_content(viewer._repr_html_())
        frame = page.frame_locator("iframe")
        get_readout(frame)
        assert frame.locator("canvas").count() == (1 if 1 in shape else 3)
        overflow = "e => [e.scrollWidth - innerWidth, e.scrollHeight - innerHeight]"
        assert max(frame.locator("html").evaluate(overflow)) <= 0


def test_report_failure_keeps_existing_file(small_atlas, tmp_path):
    path = tmp_path / "r.html"
    path.write_text("old")
    with pytest.raises(TypeError, match=r"space\.map"):
        neuro.report(
            {"good": neuro.RegionSpace(small_atlas).map(np.ones(4)), "bad": np.ones(4)}, path
        )
    assert path.read_text() == "old"
