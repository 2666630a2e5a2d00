"""Time the jobs, print the tables, and write them and the plot to output/speed.

A run of all jobs on a CPU also redraws the manual's figure.

A job is a function from a device's name to rows. To add one, list it in the ``JOBS`` of a module
in ``MODULES``.
"""

import argparse
import platform
import re
import shutil
import warnings
from importlib import import_module
from pathlib import Path

import torch
from sklearn.exceptions import ConvergenceWarning

from benchmarks.speed import report

MODULES = [
    "hcp",
    "mlp",
    "prefix_variants",
    "selection",
    "deep",
    "estimators",
    "studies",
    "inference",
    "haufe",
    "neuro",
    "imports",
]
OUTPUT = Path("output/speed")
FIGURE = Path("docs/images/speed.png")


def describe_hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{name[1] if name else platform.processor()}, {torch.get_num_threads()} threads"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="modules, or module.job; all by default")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", category=ConvergenceWarning)
    warnings.filterwarnings("ignore", "No single swap crosses|The map relies on only|.*than chance")

    jobs = []
    for name in options.names or MODULES:
        module, _, job_name = name.partition(".")
        if module not in MODULES:
            parser.error(f"choose modules from {MODULES}")
        listed = {job.__name__: job for job in import_module(f".{module}", __package__).JOBS}
        if job_name and job_name not in listed:
            parser.error(f"the jobs of {module} are {list(listed)}")
        jobs += [listed[job_name]] if job_name else listed.values()

    machine = describe_hardware(options.device)
    rows = []
    lines = [f"{machine}, PyTorch {torch.__version__}\n", report.HEADER]
    print(*lines, sep="\n")
    for job in jobs:
        for row in job(options.device):
            rows.append(row)
            lines.append(report.format_row(row))
            print(lines[-1], flush=True)
    summary = report.format_summary(rows)
    print(f"\n{summary}")

    OUTPUT.mkdir(parents=True, exist_ok=True)
    (OUTPUT / "table.md").write_text("\n".join(lines) + "\n", encoding="utf-8")
    (OUTPUT / "summary.md").write_text(summary + "\n", encoding="utf-8")
    report.plot_summary(rows, machine, OUTPUT / "speed.png")
    if not options.names and options.device == "cpu":
        shutil.copy(OUTPUT / "speed.png", FIGURE)


if __name__ == "__main__":
    main()
