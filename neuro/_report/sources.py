"""The results that a report shows. They are typed by protocol, as neuro imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol, cast, runtime_checkable

import pandas as pd

from neuro._arrays import Numbers
from neuro._plotting.chart import Chart
from neuro._report.findings import HasTests, PermutationTest
from neuro._spaces.brain_map import BrainMap, check_map
from neuro._spaces.significance import have_same_features
from neuro._spaces.space import Space, check_space


@runtime_checkable
class Comparison(Protocol):
    """Several methods' maps of one model, by name."""

    @property
    def importance(self) -> Mapping[str, Numbers]: ...
    @property
    def settings(self) -> Mapping[str, str]: ...
    def agreement(self) -> pd.DataFrame: ...


@runtime_checkable
class Study(Comparison, HasTests, Chart, Protocol):
    """A cross-validated comparison."""

    @property
    def metric(self) -> str: ...
    @property
    def metrics(self) -> pd.DataFrame: ...
    @property
    def chance(self) -> float: ...
    @property
    def score_p(self) -> float | None: ...
    @property
    def caution(self) -> str | None: ...
    @property
    def deletion_curves(self) -> Chart | None: ...
    def describe(self) -> str: ...


@dataclass(frozen=True, eq=False)
class ReportedMap:
    """One method's map, with its proper name and any test."""

    title: str
    brain: BrainMap[Space]
    settings: str = ""
    test: PermutationTest | None = None


def collect_maps(maps: object, space: Space | None) -> dict[str, ReportedMap]:
    if space is not None:
        check_space(space)
    if isinstance(maps, Comparison):
        if space is None:
            raise TypeError(
                f"space is None, and a {type(maps).__name__} does not locate its features in the "
                "brain. Call report(result, path, space=space)."
            )
        tests = maps.tests if isinstance(maps, Study) else {}
        titles = getattr(maps, "titles", {})
        return {
            name: ReportedMap(
                titles.get(name, name),
                space.map(maps, name),
                maps.settings.get(name, ""),
                tests.get(name),
            )
            for name in maps.importance
        }
    if not isinstance(maps, Mapping) or not maps:
        raise TypeError(
            "maps must be a dict such as {'BoCSoR': brain}, or the result of cross_explain or "
            f"compare; got {type(maps).__name__ if maps != {} else 'an empty dict'}."
        )
    brains = {
        name: check_map(item) if space is None or isinstance(item, BrainMap) else space.map(item)
        for name, item in maps.items()
    }
    return {name: ReportedMap(str(name), cast(BrainMap, brain)) for name, brain in brains.items()}


def compute_agreement(maps: object, items: Mapping[str, ReportedMap]) -> pd.DataFrame | None:
    """Return Pearson's r between the maps, if there are several over the same features."""
    first, *others = (item.brain.space for item in items.values())
    if not others or not all(have_same_features(first, other) for other in others):
        return None
    if isinstance(maps, Comparison):
        return maps.agreement().rename({name: item.title for name, item in items.items()})
    return pd.DataFrame({name: item.brain.values for name, item in items.items()}).corr()
