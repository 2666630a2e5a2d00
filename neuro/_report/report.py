"""The HTML report of a study, a comparison or several maps."""

import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import TypeAlias, cast

from neuro._arrays import Numbers
from neuro._docstrings import fill_doc
from neuro._io.images import ImageLike
from neuro._io.saved_map import get_package_versions, write_text_atomically
from neuro._messages import check_count
from neuro._plotting.layout.figure import PlotOptions
from neuro._plotting.maps import broadcast_options
from neuro._report.figures import HEADINGS, list_notes, render_chart, render_figures
from neuro._report.findings import PermutationTest, find_level_groups, make_findings_table
from neuro._report.pages import render_template
from neuro._report.rankings import create_rankings
from neuro._report.sources import Comparison, ReportedMap, Study, collect_maps, compute_agreement
from neuro._report.tables import create_agreement_table, create_findings_table, create_metrics_table
from neuro._spaces.aggregation import Part
from neuro._spaces.brain_map import BrainMap
from neuro._spaces.significance import ALPHA, FWE_CRITERION, format_unit
from neuro._spaces.space import Space

_Card: TypeAlias = Mapping[str, object]  # one map's content in one section
_Cards: TypeAlias = Mapping[str, _Card]  # by the section's heading
_ByMap: TypeAlias = float | Mapping[str, float] | None

_SUMMARY_ROWS = 5
_TEST_NAMES = {
    "association": "Association with the target",
    "model_use": "Use by the model",
    "refit": "Comparison with refitted models",
}


@fill_doc
def report(
    maps: Mapping[str, BrainMap | Numbers] | Comparison,
    path: str | os.PathLike[str],
    *,
    space: Space | None = None,
    title: str = "Brain maps",
    part: Part | None = None,
    top: int = 10,
    threshold: _ByMap = None,
    vmin: _ByMap = None,
    significant: object = None,
    bg_img: ImageLike | None = None,
) -> Path:
    """Write one self-contained HTML page that shows maps side by side.

    For a study it starts with any caution, the model's performance and each level's findings, as
    :func:`make_findings_table` lists them. Then each map gets a viewer, every applicable figure,
    and tables of its strongest values. It ends with the Methods paragraph.

    Parameters
    ----------
    maps : Study, Comparison, or dict of str to BrainMap
        The result of `cross_explain` or `compare`, or maps by name. A study's maps are signed, and
        each figure marks the features or groups with a family-wise p of 0.05 or less.
    path : path-like
        The file to write. An earlier one is replaced only once the new one is complete.
    %(space)s
    title : str, default="Brain maps"
        The title of the page.
    %(figure_part)s
    top : int, default=10
        The row count of each table of strongest values. Zeros are omitted, and ties with the last
        row are named. It does not limit the findings.
    threshold : float or dict of str to float, optional
        Hide zeros and smaller absolute values in the viewers and figures, of all maps or by name.
    vmin : float or dict of str to float, optional
        The lower limit of the colour scale. A figure whose scale is signed, or peaks below it,
        keeps its own scale.
    significant : object or dict, optional
        What to mark, as in `view`, for all maps or by name. It changes no table.
    %(bg_img)s

    Returns
    -------
    pathlib.Path
        The path of the page.

    Examples
    --------
    %(edge_example)s
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     neuro.report({"Planted": brain}, f"{directory}/maps.html").name
    'maps.html'
    """
    items = collect_maps(maps, space)
    if Path(path).is_dir():
        raise ValueError(f"path must name a file, but {path} is a directory.")
    check_count("top", top)
    arguments = {"threshold": threshold, "vmin": vmin, "significant": significant}
    study = maps if isinstance(maps, Study) else None

    findings: list[_Cards] = []
    summaries: list[_Cards] = []
    figures, rankings = [], []
    for (name, item), options in zip(
        items.items(), broadcast_options(items, arguments), strict=True
    ):
        map_part = part or ("signed" if item.brain.direction else None)
        figures.append(dict(render_figures(item, cast(PlotOptions, options), map_part, bg_img)))
        rankings.append(
            {key: {"table": table} for key, table in create_rankings(item, map_part, top)}
        )
        if study is None or item.test is None:
            _, table = next(create_rankings(item, map_part, min(top, _SUMMARY_ROWS)))
            summaries.append({"Top features": {"table": table}})
            findings.append({})
        else:
            findings.append(dict(_create_findings(study, name, item, item.test)))
            summaries.append({"Findings": _summarize_findings(item.test, findings[-1])})

    sections = _group_cards(findings) | _group_cards(figures, *HEADINGS.values())
    correlations = compute_agreement(maps, items)
    page = render_template(
        "report.html",
        title=title,
        study=study,
        metrics=study and create_metrics_table(study.metrics),
        charts=study and _render_charts(study),
        agreement=None if correlations is None else create_agreement_table(correlations),
        maps=list(items.values()),
        notes=[list_notes(item.brain.space) for item in items.values()],
        summaries=_group_cards(summaries),
        sections=sections | _group_cards(rankings),
        versions=get_package_versions(),
    )
    return write_text_atomically(page, path)


def _group_cards(cards: Sequence[_Cards], *first_headings: str) -> dict[str, list[_Card | None]]:
    """Convert each map's cards to each section's. The map with the most determines their order."""
    headings = [*first_headings, *chain(*sorted(cards, key=len, reverse=True))]
    sections = {heading: [by_heading.get(heading) for by_heading in cards] for heading in headings}
    return {heading: content for heading, content in sections.items() if any(content)}


def _render_charts(study: Study) -> dict[str, str]:
    charts = {"Held-out predictions": study, "Deletion curves": study.deletion_curves}
    return {key: render_chart(chart, key) for key, chart in charts.items() if chart is not None}


def _create_findings(
    study: Study, method: str, item: ReportedMap, test: PermutationTest
) -> Iterator[tuple[str, _Card]]:
    """Yield the heading and the card of the features' findings, and then of each level's."""
    space = item.brain.space
    for level in (None, *test.levels):
        rows = make_findings_table(study, space, method, level)
        total, unit = space.count_features(), space.feature_type
        if level is not None:
            total, groups = len(test.levels[level]), find_level_groups(space, test, level)
            unit = f"{level} groups" if groups is None else format_unit(space, groups)
            unit += " (as a level)" * (unit == space.feature_type)
        count = f"{len(rows):,} of {total:,} {unit}"
        table = create_findings_table(space, rows, level) if len(rows) else None
        verdict = f"{FWE_CRITERION.capitalize()}: {count}."
        yield f"Significant {unit}", {"verdict": verdict, "count": count, "table": table}


def _summarize_findings(test: PermutationTest, cards: _Cards) -> _Card:
    permutation_count = test.n_permutations
    verdict = f"{_TEST_NAMES[test.kind]}, at {FWE_CRITERION} ({permutation_count:,} permutations)."
    if (min_p := 1 / (1 + permutation_count)) > ALPHA:
        verdict += f" With so few, p cannot fall below {min_p:.2g}."
    return {"verdict": verdict, "counts": {key: card["count"] for key, card in cards.items()}}
