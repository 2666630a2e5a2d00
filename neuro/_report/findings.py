"""The table of a study's significant features, groups or clusters."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Literal, Protocol, cast

import numpy as np
import pandas as pd

from neuro._arrays import Numbers, compute_group_means
from neuro._atlas.regions import XYZ, get_group_codes, get_unique_names
from neuro._messages import check_choice
from neuro._spaces.levels import Groups, UnknownLevelError, find_groups
from neuro._spaces.locations import locate_features, locate_regions
from neuro._spaces.significance import ALPHA, is_significant
from neuro._spaces.space import Space, check_space

_MIN_AGREEMENT = 2 / 3  # the fraction of a group's members that must share its direction


class PermutationTest(Protocol):
    """A test of one method's map, and of its levels."""

    @property
    def kind(self) -> str: ...
    @property
    def observed(self) -> Numbers: ...
    @property
    def statistic(self) -> Numbers: ...
    @property
    def p_values(self) -> Numbers: ...
    @property
    def p_fdr(self) -> Numbers: ...
    @property
    def p_fwe(self) -> Numbers: ...
    @property
    def n_permutations(self) -> int: ...
    @property
    def levels(self) -> Mapping[str, pd.DataFrame]: ...


class HasTests(Protocol):
    """The result of ``cross_explain`` or of ``confirm_model``."""

    @property
    def classes(self) -> Sequence[Hashable]: ...
    @property
    def effect(self) -> Numbers | Mapping[Hashable, Numbers]: ...
    @property
    def tests(self) -> Mapping[str, PermutationTest]: ...


def make_findings_table(
    study: HasTests,
    space: Space,
    method: str,
    level: str | None = None,
    *,
    alpha: float = ALPHA,
    correction: Literal["fwe", "fdr"] = "fwe",
) -> pd.DataFrame:
    """List every significant feature, group or cluster, by ascending p-value.

    Parameters
    ----------
    study : Study
        The result of `cross_explain` with `n_permutations`, or of `confirm_model`.
    space : EdgeSpace, RegionSpace, VoxelSpace or GrayordinateSpace
        The space of the study's features.
    method : str
        A key of `study.tests`.
    level : str, optional
        One of the study's `levels`. By default the rows are single features, an edge once.
    alpha : float, default=0.05
        The largest corrected p-value to list; 1 lists everything.
    correction : {"fwe", "fdr"}, default="fwe"
        Whether `alpha` applies to ``p_fwe`` or to ``p_fdr``.

    Returns
    -------
    DataFrame
        First the location: ids, names and ``x``, ``y``, ``z`` in mm, of both endpoints for an edge
        and of the peak for a cluster, which also lists its ``regions``. Then, for a level,
        ``n_features`` and the ``positive_fraction`` of them. Then ``direction`` (in words),
        ``effect`` (the partial correlation, or a group's mean), ``importance``, ``statistic``,
        ``p_value``, ``p_fdr`` and ``p_fwe``. Beyond two classes, ``effect`` is that of the class
        that differs most from the others. A level's rows are indexed by group.

    Raises
    ------
    ValueError
        If the study has no test of ``method`` or ``level``, or its features are not the space's.

    Examples
    --------
    >>> from sklearn.linear_model import LogisticRegression
    >>> import neuro
    >>> from torch_bocsor import cross_explain
    >>> atlas = neuro.brainnetome().subset([1, 2, 21, 106, 211, 232])
    >>> scans = neuro.simulate_connectomes(atlas, n_scans=120, n_edges=1, effect=0.4)
    >>> study = cross_explain(LogisticRegression(), scans.X, scans.y, "haufe", n_permutations=99)
    >>> neuro.make_findings_table(study, scans.space, "haufe")["direction"].tolist()
    ['higher in class 1']
    """
    check_space(space)
    check_choice("correction", correction, ("fwe", "fdr"))
    if not 0 < alpha <= 1:
        raise ValueError(f"alpha must be above 0 and at most 1; got {alpha!r}.")
    if not getattr(study, "tests", None):
        raise ValueError(
            f"study ({type(study).__name__}) has no tests. Pass the result of cross_explain or "
            "confirm_model, with n_permutations above 0."
        )
    check_choice("method", method, study.tests)
    test = study.tests[method]
    check_choice("level", level, (None, *test.levels))
    features = read_feature_results(space, test)
    table = features if level is None else test.levels[level]
    p_values = table[f"p_{correction}"].to_numpy()
    rows = np.flatnonzero(is_significant(p_values, alpha))
    rows = rows[np.lexsort((-table["statistic"].abs().to_numpy()[rows], p_values[rows]))]

    effects = _read_effects(study, space)
    if level is None:
        locations = locate_features(space, rows)
        groups = Groups(locations.index, rows, np.arange(len(rows)))
    elif (level_groups := find_level_groups(space, test, level)) is not None:
        groups = level_groups.select_groups(rows)
        locations = _locate_groups(space, groups, features["statistic"].to_numpy())
    else:  # the user's own level, whose members are not stored
        table = table.iloc[rows]
        signs = table["statistic" if test.kind == "association" else "effect"]
        signs = signs if len(effects) == 1 else signs * np.nan
        directions = [_format_direction(next(iter(effects)), sign) for sign in signs]
        return table.assign(direction=directions)

    results = table.iloc[rows][features.columns].set_axis(locations.index)
    statistics = results["statistic"].to_numpy() if test.kind == "association" else None
    directions = _compute_directions(groups, effects, statistics).set_axis(locations.index)
    if level is None:
        directions = directions.drop(columns="positive_fraction")
    return pd.concat([locations, directions, results], axis=1)


def read_feature_results(space: Space, test: PermutationTest) -> pd.DataFrame:
    """Return the importance, statistic and p-values of each of a map's values."""
    maps = {"importance": test.observed, "statistic": test.statistic, "p_value": test.p_values}
    maps |= {"p_fdr": test.p_fdr, "p_fwe": test.p_fwe}
    table = pd.DataFrame({column: space.map(data).values for column, data in maps.items()})
    # As float64, a float32 p-value of 0.05 would exceed 0.05, and print with spurious digits.
    columns = [key for key, data in maps.items() if "float32" in str(getattr(data, "dtype", ""))]
    return table.astype(dict.fromkeys(columns, np.float32))


def find_level_groups(space: Space, test: PermutationTest, level: str) -> Groups | None:
    """Return the group of each of a level's rows, or None if the space does not define them."""
    try:
        groups = find_groups(space, test.levels[level])
    except UnknownLevelError:
        return None
    if groups is not None and groups.by is None and isinstance(test.p_fwe, pd.Series):
        space.check_column_order(test.p_fwe.index)
    return groups


def _read_effects(study: HasTests, space: Space) -> dict[str | None, np.ndarray]:
    """Return each feature's effect, by the name of the class that a positive one favours."""
    effect, classes = study.effect, study.classes
    if not classes:
        return {None: space.map(cast(Numbers, effect)).values}
    maps = effect if isinstance(effect, Mapping) else {classes[1]: effect}
    return {
        name if isinstance(name, str) else f"class {name}": space.map(data).values
        for name, data in maps.items()
    }


def _compute_directions(
    groups: Groups, effects: dict[str | None, np.ndarray], statistics: np.ndarray | None
) -> pd.DataFrame:
    """Describe each group's mean effect. Signed ``statistics`` test that mean, and set its sign."""
    count, names = len(groups.names), list(effects)
    members = np.stack([values[groups.features] for values in effects.values()])
    means = np.stack([compute_group_means(row, groups.codes, count)[0] for row in members])
    selected = np.abs(means).argmax(axis=0)  # of the classes
    effect = means[selected, np.arange(count)]
    is_positive = members[selected[groups.codes], np.arange(len(groups.codes))] > 0
    fractions = compute_group_means(is_positive, groups.codes, count)[0]

    signs = effect if statistics is None or len(names) > 1 else statistics
    texts = [[_format_direction(name, sign) for sign in (-1, 0, 1)] for name in names]
    directions = np.array(texts, object)[selected, np.sign(np.nan_to_num(signs)).astype(int) + 1]
    if statistics is None:  # a model may use a group whose effects cancel
        agreement = np.where(effect > 0, fractions, 1 - fractions)
        directions[agreement < _MIN_AGREEMENT - 1e-9] = "mixed"
    return pd.DataFrame({"positive_fraction": fractions, "direction": directions, "effect": effect})


def _format_direction(class_name: str | None, sign: float) -> str:
    if not abs(sign) > 0:
        return "none"
    if class_name is None:
        return f"{'rises' if sign > 0 else 'falls'} with the target"
    return f"{'higher' if sign > 0 else 'lower'} in {class_name}"


def _locate_groups(space: Space, groups: Groups, statistics: np.ndarray) -> pd.DataFrame:
    """Locate a region by its centroid, and a cluster by the member with the largest statistic."""
    table, sizes = pd.DataFrame(index=groups.names), groups.count_features()
    if groups.by == "region":
        names = get_group_codes(space.get_atlas().regions, "region")[1]
        table = locate_regions(space, names.get_indexer(groups.names)).reset_index()
        if space.is_dense and table["x"].isna().any():  # a surface atlas has no centroids
            points = locate_features(space, groups.features)[XYZ]
            table[XYZ] = table[XYZ].fillna(points.groupby(groups.codes).mean())
    elif groups.by is None:
        order = np.lexsort((-np.abs(statistics[groups.features]), groups.codes))
        peaks = groups.features[order][(np.cumsum(sizes) - sizes)[sizes > 0]]
        table = locate_features(space, peaks).reset_index(drop=not space.is_dense)
        table = table.set_axis(np.flatnonzero(sizes)).reindex(range(len(sizes)))
        if space.atlas is not None:
            table["regions"] = _list_regions(space, groups)
        if space.is_dense and space.has_volume():
            affine = space.get_cell_volume().grid.affine
            table["size_mm3"] = (sizes * abs(np.linalg.det(affine[:3, :3]))).round(3)
    return table.set_axis(groups.names).assign(n_features=sizes)


def _list_regions(space: Space, groups: Groups) -> np.ndarray:
    """Join the names of each cluster's regions, by descending feature count."""
    if space.edge_list is None:
        regions, codes = space.get_feature_regions()[groups.features], groups.codes
    else:
        regions = space.edge_list.get_endpoints()[:, groups.features].ravel()
        codes = np.tile(groups.codes, 2)
    counts = pd.DataFrame({"cluster": codes, "region": regions})[regions >= 0].value_counts()
    pairs = counts.sort_index().sort_values(ascending=False, kind="stable").reset_index()
    names = pd.Series(get_unique_names(space.get_atlas().regions)[pairs["region"]], dtype=object)
    joined = names.groupby(pairs["cluster"]).agg(", ".join)
    return joined.reindex(range(len(groups.names)), fill_value="").to_numpy()
