"""Checksummed downloads into nilearn's data directory."""

import os
import shutil
import stat
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]

_TIMEOUT_SECONDS = 30


def find_cached_file(relative_path: str, checksum: str, data_dir: PathLike | None) -> Path | None:
    """Return a readable cached copy of a file that has the expected SHA-256, or None."""
    import pooch

    for path in _list_cache_paths(relative_path, data_dir):
        with suppress(PermissionError):  # another user's file or directory
            if path.is_file() and pooch.file_hash(path) == checksum:
                return path
    return None


def fetch_file(
    relative_path: str, checksum: str, data_dir: PathLike | None, mirrors: Sequence[str], hint: str
) -> Path:
    """Return the cached file, or try each mirror. pooch discards a file with a wrong checksum."""
    if (path := find_cached_file(relative_path, checksum, data_dir)) is not None:
        return path
    # nilearn lists shared directories first, and they may be read-only.
    candidates = _list_cache_paths(relative_path, data_dir)
    path = next((path for path in candidates if is_writable(path.parent)), candidates[-1])
    failures = []
    for mirror in [mirrors] if isinstance(mirrors, str) else mirrors:
        url = f"{mirror.rstrip('/')}/{path.name}"
        try:
            _download_file(url, checksum, path)
        except (OSError, ValueError) as error:
            failures.append(f"  {url}: {error}\n")
        else:
            return path
    raise OSError(
        f"Could not download {path.name}:\n{''.join(failures)}{hint} "
        f"Or save it as {path}; its SHA-256 is {checksum}."
    )


def _download_file(url: str, checksum: str, path: Path) -> None:
    """Replace ``path`` with a file of the default permissions, without chmod."""
    import pooch

    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".downloading-", dir=path.parent) as staging:
        downloader = pooch.HTTPDownloader(timeout=_TIMEOUT_SECONDS)
        download = pooch.retrieve(url, checksum, path.name, staging, downloader=downloader)
        # pooch's file has mode 0600, whereas a new one follows the umask and any default ACL.
        shutil.copyfile(download, Path(staging, "copy")).replace(path)


def _list_cache_paths(relative_path: str, data_dir: PathLike | None) -> list[Path]:
    from nilearn.datasets import get_data_dirs

    return [Path(root).expanduser() / relative_path for root in get_data_dirs(data_dir)]


def is_writable(directory: Path) -> bool:
    # Path.exists would raise within a directory that the user may not enter.
    ancestor = next(path for path in (directory, *directory.parents) if os.access(path, os.F_OK))
    # os.access alone is true for root, as in most containers, even on a read-only directory.
    return os.access(ancestor, os.W_OK) and bool(ancestor.stat().st_mode & stat.S_IWUSR)
