"""Keep raw results on disk, so that a run can be resumed and its tables and figures redone."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import joblib
import pandas as pd

T = TypeVar("T")


def load_or_compute(path: Path, measure: Callable[[], T]) -> T:
    """Return the result stored at ``path``, computing it first if there is none."""
    file, unfinished = Path(f"{path}.joblib"), Path(f"{path}.part")
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        joblib.dump(measure(), unfinished)
        unfinished.replace(file)
    return joblib.load(file)


def print_table(title: str, table: pd.DataFrame) -> None:
    print(f"\n{title}\n{table.round(3).to_string()}")
