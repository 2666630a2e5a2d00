"""Averaging of a scan over regions, and cleaning of the signals with nilearn."""

import inspect
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd

from neuro._arrays import Numbers, divide_by_counts, to_array
from neuro._geometry.label_volume import SparseLabelVolume
from neuro._io.images import Chunk
from neuro._io.tables import read_numeric_table
from neuro._messages import format_list

Confounds: TypeAlias = Numbers | str | os.PathLike[str]

# The defaults of nilearn's maskers. signal.clean would detrend, z-score and assume a TR of 2.5 s.
_CLEANING_DEFAULTS = {"detrend": False, "standardize": None, "t_r": None}
_CONFOUNDS_HINT = "Select fMRIPrep's columns with nilearn.interfaces.fmriprep.load_confounds."


# The caller reports values that are not finite.
@np.errstate(invalid="ignore")
def average_voxels(
    chunks: Iterable[Chunk], volume: SparseLabelVolume, region_count: int
) -> np.ndarray:
    """Average chunks of shape (x, y, z, time) over each region, giving (time, regions)."""
    sizes = volume.count_voxels(region_count)
    sorted_voxels = volume.voxels[np.argsort(volume.region_indices, kind="stable")]
    is_present = sizes > 0
    starts = (np.cumsum(sizes) - sizes)[is_present]
    means = []
    for chunk in chunks:
        sums = np.zeros((chunk.unscaled.shape[3], region_count))
        if chunk.unscaled.flags.f_contiguous:  # as in a file, each frame is contiguous
            for time, frame in enumerate(chunk.unscaled.T):
                values = frame.take(sorted_voxels)
                sums[time, is_present] = np.add.reduceat(values, starts, dtype=float)
        else:
            for region, voxels in enumerate(np.split(sorted_voxels, np.cumsum(sizes)[:-1])):
                indices = np.unravel_index(voxels, volume.grid.shape, order="F")
                sums[:, region] = chunk.unscaled[indices].sum(0, float)
        means.append(divide_by_counts(sums, sizes) * chunk.slope + chunk.intercept)
    return np.vstack(means)


def average_grayordinates(
    chunks: Iterable[Chunk], region_indices: np.ndarray, shape: tuple[int, int]
) -> np.ndarray:
    """Average chunks of shape (time, grayordinates) into ``shape``, which is (time, regions).

    ``region_indices`` has the region of each grayordinate, or -1.
    """
    sums = np.zeros(shape[::-1])
    start = 0
    for chunk in chunks:
        series = chunk.unscaled.T  # in a file, each grayordinate's time series is contiguous
        indices = region_indices[start : start + len(series)]
        start += len(series)
        for region in np.unique(indices[indices >= 0]):
            members = series[indices == region]
            with np.errstate(invalid="ignore"):  # the caller reports values that are not finite
                sums[region] += members.sum(0, float) * chunk.slope + len(members) * chunk.intercept
    sizes = np.bincount(region_indices[region_indices >= 0], minlength=shape[1])
    return divide_by_counts(sums.T, sizes)


def check_cleaning_options(options: Mapping[str, object]) -> None:
    """Reject a misspelt option, which nilearn would ignore, and a filter without ``t_r``."""
    if not options:
        return
    from nilearn.signal import clean

    known = inspect.signature(clean).parameters.keys() - {"signals", "confounds", "kwargs"}
    unknown = [key for key in options if key not in known and not key.startswith("butterworth__")]
    if unknown:
        raise TypeError(
            f"{format_list(unknown)} is not an option of nilearn.signal.clean, which takes "
            f"{format_list(sorted(known), 20)}."
        )
    for key in ("low_pass", "high_pass"):
        if options.get(key) is not None and options.get("t_r") is None:
            raise ValueError(f"{key}={options[key]!r} needs t_r, the repetition time in seconds.")


def clean_signals(
    signals: np.ndarray, confounds: Confounds | None, options: Mapping[str, object]
) -> np.ndarray:
    """Clean (time, regions) signals. Empty regions stay NaN, and constant ones stay constant."""
    from nilearn.signal import clean

    regressors = None if confounds is None else _prepare_confounds(confounds, len(signals))
    is_present = ~np.isnan(signals[0])
    cleaned = clean(
        signals[:, is_present], confounds=regressors, **{**_CLEANING_DEFAULTS, **options}
    )
    result = np.full((len(cleaned), signals.shape[1]), np.nan)
    result[:, is_present] = cleaned
    # Cleaning turns a constant into rounding noise, which would correlate like any signal.
    is_constant = (signals == signals[0]).all(axis=0)
    result[:, is_constant] = result[:, is_constant].mean(axis=0)
    return result


def _prepare_confounds(confounds: Confounds, frame_count: int) -> np.ndarray:
    """Return finite confounds of shape (frame_count, regressors)."""
    if isinstance(confounds, tuple) and len(confounds) == 2 != frame_count:
        raise TypeError(
            "confounds is a pair, as load_confounds returns. Pass the first as confounds and the "
            "second as sample_mask."
        )
    if isinstance(confounds, str | os.PathLike):
        confounds = read_numeric_table(Path(confounds).expanduser())
    values = to_array(confounds, "confounds").astype(float)
    values = values[:, None] if values.ndim == 1 else values
    if values.ndim != 2 or len(values) != frame_count:
        raise ValueError(
            f"confounds must have one row for each of the {frame_count} volumes of image; got "
            f"shape {values.shape}."
        )
    if len(invalid := np.flatnonzero(~np.isfinite(values).all(axis=0))):
        columns = confounds.columns[invalid] if isinstance(confounds, pd.DataFrame) else invalid
        raise ValueError(
            f"confounds has missing values in the columns {format_list(columns)}. {_CONFOUNDS_HINT}"
        )
    if values.shape[1] >= frame_count - 1:
        raise ValueError(
            f"confounds has {values.shape[1]} columns, which leave no degrees of freedom in "
            f"{frame_count} volumes. {_CONFOUNDS_HINT}"
        )
    return values
