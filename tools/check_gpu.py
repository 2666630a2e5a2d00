"""Run the CUDA tests and the benchmark on a machine with a GPU and no network.

1. Where there is a network, ``wheels`` downloads the few packages that such a machine tends to
   lack, about 16 MB, into ``.wheels``.
2. Copy the checkout, with that directory.
3. There, ``check`` uses the machine's own Python, PyTorch, pytest and scientific libraries. What
   they lack goes to a temporary directory, and nothing of theirs changes.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WHEELS = ROOT / ".wheels"
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
# All are pure Python, so the same wheels serve every machine.
OFFLINE_PACKAGES = [
    "captum",
    "importlib_resources",
    "nibabel",
    "nilearn",
    "packaging",
    "platformdirs",
]
OFFLINE_PACKAGES += ["cloudpickle", "pooch", "requests"]
TESTS = ["tests/torch_bocsor/devices/test_cuda.py", "tests/torch_bocsor/model/test_models.py"]
JOBS = ["mlp.time_paper_size", "deep.time_full_size", "hcp", "inference", "haufe"]


def download_wheels() -> None:
    for stale in WHEELS.glob("*.whl"):
        stale.unlink()
    options = ["--no-deps", "--only-binary=:all:", "--constraint", ROOT / "constraints.txt"]
    subprocess.run(
        [*PIP, "download", "--quiet", *options, "--dest", WHEELS, *OFFLINE_PACKAGES], check=True
    )


def install_missing_packages(directory: str) -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    offline = [*PIP, "install", "--quiet", "--no-index", "--find-links", WHEELS]
    # `--target` ignores what is installed, so first ask pip which wheels are needed.
    dry_run = [*offline, "--dry-run", "--report", "-", "pytest", *project["dependencies"]]
    process = subprocess.run(dry_run, stdout=subprocess.PIPE)
    if process.returncode:
        sys.exit(f"Put a wheel of the package that pip names in {WHEELS}, and run this again.")
    wheels = [entry["download_info"]["url"] for entry in json.loads(process.stdout)["install"]]
    if wheels:
        subprocess.run([*offline, "--no-deps", "--target", directory, *wheels], check=True)


def run_checks(device: str, jobs: list[str], output: Path) -> int:
    """Run both parts, even if the first fails, and keep their logs."""
    parts = {
        "tests": ["pytest", "-q", "-rs", "-p", "no:cacheprovider", *TESTS],
        "benchmark": ["benchmarks.speed", "--device", device, *jobs],
    }
    output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as directory:
        install_missing_packages(directory)
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join([str(ROOT), directory]),
            "PYTHONUNBUFFERED": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "TORCH_BOCSOR_TEST_DEVICE": device,  # so that a missing GPU fails, and is not skipped
        }
        codes = [
            run_and_log([sys.executable, "-m", *command], environment, output / f"{name}.log")
            for name, command in parts.items()
        ]
    return int(any(codes))


def run_and_log(command: list[str], environment: dict[str, str], log: Path) -> int:
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "bufsize": 0}
    with (
        log.open("wb", buffering=0) as file,
        subprocess.Popen(command, cwd=ROOT, env=environment, **pipes) as process,
    ):
        while chunk := process.stdout.read(4096):  # not by lines, so that pytest's dots show
            os.write(sys.stdout.fileno(), chunk)
            file.write(chunk)
    return process.returncode


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("step", choices=["wheels", "check"])
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu is a dry run"
    )
    parser.add_argument("--jobs", nargs="+", default=JOBS, help="jobs of benchmarks.speed")
    parser.add_argument("--output", type=Path, default=ROOT / "output/gpu", help="for the logs")
    options = parser.parse_args()
    if options.step == "wheels":
        download_wheels()
    else:
        sys.exit(run_checks(options.device, options.jobs, options.output))
