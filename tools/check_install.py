"""Install the package as a user would, in new environments outside the checkout, and use it."""

import argparse
import re
import subprocess
import sys
import tarfile
import tempfile
import tomllib
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PACKAGE_DATA = ["*/py.typed", "neuro/data/*", "neuro/templates/*"]


def run_command(*command: object, cwd: Path) -> None:
    subprocess.run([str(argument) for argument in command], cwd=cwd, check=True)


def create_environment(directory: Path, *requirements: object) -> Path:
    venv.create(directory, with_pip=True)
    python = directory / "bin/python"
    run_command(python, "-m", "pip", "install", "--quiet", *requirements, cwd=directory)
    return python


def build_wheel(directory: Path) -> Path:
    """Build the wheel and the sdist, and check that both contain the package data."""
    run_command(
        sys.executable, "-m", "build", "--quiet", "--outdir", directory, ROOT, cwd=directory
    )
    [wheel], [sdist] = directory.glob("*.whl"), directory.glob("*.tar.gz")
    expected = {
        path.relative_to(ROOT).as_posix() for pattern in PACKAGE_DATA for path in ROOT.glob(pattern)
    }
    with zipfile.ZipFile(wheel) as wheel_archive, tarfile.open(sdist) as sdist_archive:
        sdist_names = {name.partition("/")[2] for name in sdist_archive.getnames()}
        packaged = set(wheel_archive.namelist()) & sdist_names
    if expected - packaged:
        sys.exit(f"The wheel or the sdist lacks {sorted(expected - packaged)}")
    return wheel


def check_readme_example(temp_directory: Path) -> None:
    """Run the README's first example after installing from the wheel, and from git."""
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    example = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)[0]
    for name, source in ("wheel", build_wheel(temp_directory)), ("git", f"git+{ROOT.as_uri()}"):
        directory = temp_directory / name
        python = create_environment(directory, "--constraint", ROOT / "constraints.txt", source)
        run_command(python, "-W", "error", "-c", example, cwd=directory)
        if not (directory / "importance.nii.gz").exists():
            sys.exit(f"The README's example wrote no NIfTI file when installed from {source}")
        print(f"The README's example runs when installed from {name}.")


def run_test_suite(temp_directory: Path, oldest: bool) -> None:
    """Run the suite on the lowest or the latest versions of all dependencies."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    requirements = project["dependencies"]
    if oldest:
        requirements = [f"{bound.replace('>=', '==')}.*" for bound in requirements]
    python = create_environment(temp_directory / "venv", f"{ROOT}[test]", *requirements)
    run_command(python, "-m", "pip", "list", cwd=temp_directory)
    # Ignore the deprecation warnings that libraries of different versions cause in each other.
    warning_filters = ["-W", "ignore::DeprecationWarning", "-W", "ignore::FutureWarning"]
    run_command(python, "-m", "pytest", "-q", "-n", "2", *warning_filters, cwd=ROOT)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["readme", "oldest", "newest"])
    check = parser.parse_args().check
    with tempfile.TemporaryDirectory() as directory:
        if check == "readme":
            check_readme_example(Path(directory))
        else:
            run_test_suite(Path(directory), oldest=check == "oldest")
