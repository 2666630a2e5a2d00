"""Store each refit's result in a file, so that a rerun repeats only the unfinished ones."""

import gzip
import pickle
import tempfile
from os import PathLike
from pathlib import Path
from typing import Any

import cloudpickle

from torch_bocsor._utils.files import replace_atomically
from torch_bocsor.validation._refits.fingerprint import Fingerprinter


class CheckpointStore:
    """A directory of results, each named by the digest of all that determines it.

    Only the calling process reads and writes it, so workers need no shared file system.
    """

    def __init__(self, directory: str | PathLike[str], context: object) -> None:
        """Create `directory`. `context` holds the data and settings that all refits share."""
        self._directory = Path(directory).expanduser().absolute()
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._directory).close()
        except OSError as error:
            error.add_note(f"`checkpoint_directory` must be a writable directory: {directory}")
            raise
        # A separate instance, whose cache would otherwise keep converted copies of the data alive.
        self._context_digest = Fingerprinter().compute_digest(context, is_shared=False)
        self._fingerprinter = Fingerprinter()

    def compute_path(self, refit: object, *, is_first: bool) -> Path:
        """Return the file of `refit`. The first of a run holds what the others share with it."""
        key = self._context_digest, refit
        digest = self._fingerprinter.compute_digest(key, is_shared=is_first)
        return self._directory / f"{digest}.pickle.gz"


def load_result(path: Path) -> Any:
    """Return the result in `path`.

    Raises
    ------
    LookupError
        If the file is missing, fails gzip's checksum, or cannot be unpickled in this environment.
    """
    try:
        name, result = pickle.loads(gzip.decompress(path.read_bytes()))
    except Exception as error:  # unpickling may raise anything
        raise LookupError(path) from error
    if name != path.name:
        raise LookupError(path)
    return result


def save_result(path: Path, result: object) -> None:
    """Write `result` atomically."""
    try:
        content = cloudpickle.dumps((path.name, result))
        with replace_atomically(path) as temporary_path:
            temporary_path.write_bytes(gzip.compress(content, compresslevel=1))
    except Exception as error:
        error.add_note("This happened while a result was written to `checkpoint_directory`.")
        raise
