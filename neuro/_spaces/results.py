"""The map of one method of a study or a comparison, with the meaning of its values."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from neuro._messages import check_choice

DEFAULT_QUANTITY = "Importance"


class MethodResult(NamedTuple):
    """A map, with the attributes of :class:`BrainMap` that describe it."""

    importance: object
    quantity: str
    direction: str = ""


def select_result(result: object, method: str | None) -> MethodResult:
    """Return the map of ``method``, signed if the study has one direction; or else ``result``."""
    if method is None:
        quantity = getattr(result, "quantity", None)
        return MethodResult(result, quantity if isinstance(quantity, str) else DEFAULT_QUANTITY)
    maps = getattr(result, "importance", None)
    if not isinstance(maps, Mapping):
        raise TypeError(
            f"method={method!r} requires the result of cross_explain or compare; got "
            f"{type(result).__name__}. Omit method."
        )
    check_choice("method", method, maps)
    quantity = getattr(result, "quantities", {}).get(method, DEFAULT_QUANTITY)
    signed = getattr(result, "signed_importance", {}).get(method)
    if signed is None or isinstance(signed, Mapping):  # beyond two classes, each has its own sign
        return MethodResult(maps[method], quantity)
    return MethodResult(signed, quantity, _format_direction(getattr(result, "classes", [])))


def _format_direction(classes: Sequence[object]) -> str:
    if not classes:
        return "rises with the target"
    first, second = (name if isinstance(name, str) else f"class {name}" for name in classes)
    return f"higher in {second} than in {first}"
