"""Warnings, progress bars, and the formatting of values in messages."""

import inspect
import warnings
from collections.abc import Sequence
from pathlib import Path
from types import FrameType

from tqdm.auto import tqdm

_PACKAGE_DIRECTORY = str(Path(__file__).parents[1])


class ExplanationWarning(UserWarning):
    """The category of every warning that this package issues."""


def warn(message: str) -> None:
    """Warn at the line of the user's code that called the package."""
    frame = inspect.currentframe()
    stacklevel = 1
    while frame and _is_library_code(frame):
        frame = frame.f_back
        stacklevel += 1
    warnings.warn(message, ExplanationWarning, stacklevel=stacklevel)


def _is_library_code(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__", "")
    is_in_package = frame.f_code.co_filename.startswith(_PACKAGE_DIRECTORY)
    return is_in_package or module.startswith(("captum.", "joblib.", "contextlib", "functools"))


def create_progress_bar(description: str, total: int | None, show: bool) -> tqdm:
    """Create a progress bar that counts rows, and is silent unless `show` is true."""
    return tqdm(desc=description, total=total, unit="row", disable=not show)


def format_list(items: Sequence[object], max_items: int = 15) -> str:
    """Format the first `max_items` items in brackets, with the total if there are more."""
    text = ", ".join(str(item) for item in items[:max_items])
    if len(items) <= max_items:
        return f"[{text}]"
    return f"[{text}, ... ({len(items):,} in all)]"


def format_duration(seconds: float) -> str:
    """Format a duration in whole seconds, minutes or hours, always at least two of them."""
    if seconds < 120:
        return f"{max(seconds, 2):.0f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.0f} hours"
