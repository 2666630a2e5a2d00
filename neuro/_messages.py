"""Argument checks and helpers for error and warning messages."""

import sys
import warnings
from collections.abc import Iterable
from operator import index
from types import FrameType
from typing import SupportsIndex


def format_list(items: Iterable[object], max_items: int = 8, separator: str = ", ") -> str:
    """Join the first ``max_items`` items, and count the remainder."""
    texts = [str(item) for item in items]
    remainder = f" and {len(texts) - max_items:,} more" if len(texts) > max_items else ""
    return separator.join(texts[:max_items]) + remainder


def check_choice(argument: str, value: object, choices: Iterable[object]) -> None:
    choices = list(choices)
    if value not in choices:
        options = format_list(map(repr, choices))
        raise ValueError(f"{argument} must be one of {options}; got {value!r}.")


def check_count(argument: str, value: object, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, SupportsIndex) or index(value) < minimum:
        raise ValueError(f"{argument} must be an integer, {minimum} or more; got {value!r}.")


def warn_caller(message: str) -> None:
    """Issue a warning at the line of the first caller outside this package."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and str(frame.f_globals.get("__name__")).startswith("neuro._"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UserWarning, stacklevel=level)
