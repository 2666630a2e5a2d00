"""What the file names and the companion files of a pipeline's derivatives state about a scan."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from nibabel.filebasedimages import FileBasedImage

from neuro._io.tables import read_numeric_table

# The parts of a file name that distinguish derivatives of one acquisition.
_PROCESSING_ENTITY = re.compile(
    r"_(space|res|den|atlas|seg)-[^_.]+"  # BIDS
    r"|_desc-\d+volumes"  # XCP-D
    r"|_desc-denoise[^_]+(?=_)"  # giga_connectome
    r"|_reg-[^_.]+|_desc-(Pearson|Partial)(Nilearn|Afni)"  # C-PAC
    r"|_MSMAll"  # HCP
)
_RUN_ENTITY = re.compile(r"_(run|dir)-[^_.]+")  # XCP-D omits both when it concatenates runs
_XCP_D_SERIES = re.compile(r"(sub-.+?)_space-.*_(timeseries|desc-denoised[^_]*_bold)\.")


def check_distinct_acquisitions(paths: Iterable[Path], argument: str) -> None:
    """Reject two derivatives of one acquisition, which a broad glob pattern would both match."""
    acquisitions: dict[Path, Path] = {}
    pairs = []
    for path in paths:
        key = path.parent / _PROCESSING_ENTITY.sub("", path.name)
        pairs.append((acquisitions.setdefault(key, path), path))
    for key, path in acquisitions.items():
        if "_stat-" in key.name:  # XCP-D's entity; in other pipelines a run may lack its number
            pairs.append((acquisitions.get(key.parent / _RUN_ENTITY.sub("", key.name), path), path))
    for first, second in pairs:
        if first != second:
            raise ValueError(
                f"{argument} has both {first} and {second.name}, which derive from the same "
                "acquisition, so it would count twice. Narrow the glob pattern to one atlas and "
                "one kind of processing, and to either single or concatenated runs."
            )


def find_retained_volumes(scan: object, volume_count: int) -> np.ndarray | None:
    """Return the indices of the low-motion volumes, if XCP-D interpolated the others in ``scan``.

    Its abcd and hbcd modes interpolate the volumes that ``*_outliers.tsv`` flags, and its linc
    mode removes them. Its own correlations omit them in every mode.
    """
    source = scan.get_filename() if isinstance(scan, FileBasedImage) else scan
    path = Path(source if isinstance(source, str | os.PathLike) else "").expanduser()
    match = _XCP_D_SERIES.match(path.name)
    if match is None or not (outliers := path.with_name(f"{match[1]}_outliers.tsv")).is_file():
        return None
    flags = read_numeric_table(outliers).filter(like="framewise_displacement").to_numpy()
    if not flags.size or not np.isin(flags, (0, 1)).all():
        raise ValueError(f"{outliers} must have a column framewise_displacement of 0 and 1.")
    retained = np.flatnonzero(~flags.any(axis=1))
    if volume_count == len(retained):
        return None
    if volume_count != len(flags):
        raise ValueError(
            f"{path} has {volume_count} volumes, and {outliers.name} lists {len(flags)}, of which "
            f"{len(retained)} have low motion. Copy both from the same run of XCP-D."
        )
    return retained
