"""The directory of a saved map: its archive, its sidecar and its exported images and tables.

``load`` reads only the archive, which contains a copy of the sidecar. A save writes all files to a
staging directory, and then proceeds in this order:

1. Rename the new archive over the old one. This atomic step commits the save.
2. Delete the old exports, and rename the new sidecar over the old one.
3. Rename the new exports into the directory.

So the archive is always one whole map, and the sidecar describes every export that is present.
The next save discards the staged files of a process that was killed before step 1, and otherwise
completes steps 2 and 3. Neither symbolic links nor permission changes are needed.
"""

import io
import json
import os
import sys
import tempfile
import zipfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import numpy as np

from neuro._io.formats import MAP_WRITERS, Representation
from neuro._io.images import translate_read_errors
from neuro._io.serialization import Arrays, Json
from neuro._messages import format_list

# Version 1 has no archive and no version number. Version 2 has no sidecar within its archive.
_FORMAT_VERSION = 3
_ARCHIVE = "map.npz"
_SIDECAR = "importance.json"
_STAGING_DIRECTORY = ".neuro-staging"
_REQUIRED_KEYS = {"space", "atlas", "aggregation", "files"}
_RECORDED_PACKAGES = ("torch-bocsor", "torch", "captum", "nibabel", "nilearn", "numpy", "pandas")


def write_saved_map(
    directory: Path,
    arrays: Arrays,
    representations: Mapping[Representation, object],
    settings: Json,
    metadata: Mapping[str, object],
    overwrite: bool,
) -> None:
    """Write the archive of ``arrays``, the sidecar, and an export in each applicable format."""
    writers = {name: entry for name, entry in MAP_WRITERS.items() if entry[0] in representations}
    sidecar = _format_sidecar(settings, metadata, sorted([*writers, _ARCHIVE]))
    if directory.exists() and not directory.is_dir():
        raise ValueError(f"folder must be a directory, but {directory} is a file.")
    with _create_directory(directory), _lock_directory(directory):
        _resolve_staged_files(directory)
        _check_overwrite(directory, [*writers, _ARCHIVE, _SIDECAR], overwrite)
        staging = directory / _STAGING_DIRECTORY
        try:
            staging.mkdir()
            # The archive is staged first, so other files without it imply a committed save.
            encoded = np.frombuffer(sidecar.encode(), np.uint8)
            _write_archive(arrays | {"sidecar": encoded}, staging / _ARCHIVE)
            (staging / _SIDECAR).write_text(sidecar, encoding="utf-8")
            for name, (representation, write) in writers.items():
                write(representations[representation], staging / name)
            (staging / _ARCHIVE).replace(directory / _ARCHIVE)
            _resolve_staged_files(directory)
        except BaseException:
            _resolve_staged_files(directory)
            raise


def _resolve_staged_files(directory: Path) -> None:
    """Complete a committed save or discard an uncommitted one. This may be interrupted too."""
    staging = directory / _STAGING_DIRECTORY
    if not staging.exists():
        return
    if (staging / _ARCHIVE).exists():
        for path in sorted(staging.iterdir(), key=lambda path: path.name == _ARCHIVE):
            path.unlink()
    elif (staging / _SIDECAR).exists():
        for name in _list_saved_files(directory) - {_ARCHIVE, _SIDECAR}:
            (directory / name).unlink()
        (staging / _SIDECAR).replace(directory / _SIDECAR)
    for path in sorted(staging.iterdir()):
        path.replace(directory / path.name)
    staging.rmdir()


def _check_overwrite(directory: Path, file_names: Collection[str], overwrite: bool) -> None:
    saved = _list_saved_files(directory)
    foreign = [
        name for name in file_names if name not in saved and os.path.lexists(directory / name)
    ]
    if foreign:
        raise FileExistsError(
            f"{directory} contains {format_list(foreign)}, not from a saved map. "
            "Choose another directory."
        )
    if saved and not overwrite:
        raise FileExistsError(
            f"{directory} already contains a saved map. Choose another directory, or pass "
            "overwrite=True."
        )


def _list_saved_files(directory: Path) -> set[str]:
    """Return the names of the existing files that belong to the map in ``directory``, if any."""
    try:
        sidecar = json.loads((directory / _SIDECAR).read_bytes())
        # Another program's JSON may list files too, and those must never be replaced.
        if not {"space", "aggregation", "versions"} <= set(sidecar):
            return set()
        listed = {*sidecar["files"], _SIDECAR}
    except (OSError, ValueError, LookupError, TypeError):
        return set()
    return listed & {path.name for path in directory.iterdir()}


@contextmanager
def _create_directory(directory: Path) -> Iterator[None]:
    """Create a directory with its parents, and remove them again on an error."""
    created = [path for path in (directory, *directory.parents) if not path.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    try:
        yield
    except BaseException:
        with suppress(OSError):  # a directory that is not empty is kept
            for path in created:
                path.rmdir()
        raise


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Serialise saves to one directory. The system releases the lock of a killed process."""
    with ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            descriptor = os.open(directory, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            with suppress(OSError):  # some network file systems have no locks
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def write_text_atomically(text: str, path: str | os.PathLike[str]) -> Path:
    """Write a whole text file, or leave the existing one unchanged."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    # A rename is atomic only within one file system.
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=path.parent) as staging:
        Path(staging, "text").write_text(text, encoding="utf-8")
        Path(staging, "text").replace(path)
    return path


def _write_archive(arrays: Arrays, path: Path) -> None:
    """Write a .npz file at a low compression level, which is several times faster than NumPy's."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, array, allow_pickle=False)


def _read_archive(path: Path) -> Arrays:
    """Read each member whole, which verifies its checksum before NumPy parses its header."""
    content = io.BytesIO(path.read_bytes())
    # zipfile raises RuntimeError for corrupt flags, such as those of encryption.
    errors = ValueError, OSError, RuntimeError, zipfile.BadZipFile
    with translate_read_errors(path, *errors), zipfile.ZipFile(content) as archive:
        return {
            name.removesuffix(".npy"): np.load(io.BytesIO(archive.read(name)), allow_pickle=False)
            for name in archive.namelist()
        }


def _format_sidecar(settings: Json, metadata: Mapping[str, object], files: list[str]) -> str:
    try:
        metadata = json.loads(json.dumps(dict(metadata), default=_to_json_value, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"metadata must be a dict of strings, finite numbers and lists: {error}"
        ) from error
    sidecar = {"format_version": _FORMAT_VERSION, **settings, "versions": get_package_versions()}
    sidecar |= {"metadata": metadata, "files": files}
    return json.dumps(sidecar, indent=2, ensure_ascii=False) + "\n"


def _to_json_value(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"got a {type(value).__name__}")


def get_package_versions() -> dict[str, str | None]:
    versions: dict[str, str | None] = dict.fromkeys(_RECORDED_PACKAGES)
    for package in versions:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions


def read_saved_map(directory: Path) -> tuple[Json, Arrays]:
    """Return the sidecar and the archive's arrays. Nothing is unpickled, so no code runs."""
    path = directory / _ARCHIVE
    arrays = _read_archive(path) if path.is_file() else {}
    if "sidecar" in arrays:
        return _parse_sidecar(arrays.pop("sidecar").tobytes(), path), arrays

    if not (directory / _SIDECAR).is_file():
        raise FileNotFoundError(f"{directory} contains no saved map: it has no {_SIDECAR}.")
    sidecar = _parse_sidecar((directory / _SIDECAR).read_bytes(), directory / _SIDECAR)
    if sidecar["format_version"] > 1 and not arrays:
        raise FileNotFoundError(f"{path} is missing. Copy it from the original directory.")
    if sidecar["format_version"] > 2:
        raise ValueError(f"{path} is from another save than {_SIDECAR}. Copy the directory again.")
    return sidecar, arrays


def _parse_sidecar(content: bytes, path: Path) -> Json:
    with translate_read_errors(path, ValueError, TypeError):
        sidecar = {"format_version": 1} | json.loads(content)
    if sidecar["format_version"] not in range(1, _FORMAT_VERSION + 1):
        raise ValueError(
            f"{path.parent} is in format version {sidecar['format_version']}, and this release "
            f"reads versions 1 to {_FORMAT_VERSION}. Upgrade torch-bocsor."
        )
    if missing := _REQUIRED_KEYS - set(sidecar):
        raise ValueError(f"{path} was not written by BrainMap.save: it lacks {sorted(missing)}.")
    return sidecar
