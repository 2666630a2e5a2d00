"""How long each package takes to import."""

import subprocess
import sys
from collections.abc import Iterator

from benchmarks.common.timing import measure_median_seconds
from benchmarks.speed.rows import Row


def time_imports(device: str) -> Iterator[Row]:
    for ours, baseline in ("torch_bocsor", "captum.attr"), ("neuro", "nilearn.maskers"):
        yield Row(
            f"`import {ours}`",
            _time_import(ours),
            baselines={f"`import {baseline}`": _time_import(baseline)},
        )


def _time_import(module: str) -> float:
    command = [sys.executable, "-c", f"import {module}"]
    return measure_median_seconds(lambda: subprocess.run(command, check=True), budget=2.0)


JOBS = [time_imports]
