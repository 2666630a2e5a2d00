"""Public fMRI data, from the directory that TORCH_BOCSOR_DATA names."""

import os
from functools import cache
from pathlib import Path
from typing import NamedTuple

import nibabel as nib
import numpy as np
import pandas as pd

import neuro


class Dataset(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    groups: np.ndarray | None = None


def is_available() -> bool:
    return bool(os.environ.get("TORCH_BOCSOR_DATA"))


def load_haxby(first: str = "face", second: str = "house") -> Dataset:
    """Load 530 voxels of one subject, z-scored and grouped by run (Haxby et al. 2001)."""
    bold, mask = (
        nib.load(_get_path(f"haxby/{name}.nii.gz")).get_fdata() for name in ("bold", "mask")
    )
    table = pd.read_csv(
        _get_path("haxby/attributes_literal.txt"), sep=" ", names=["condition", "run"]
    )
    runs = pd.DataFrame(bold[mask > 0].T).groupby(table.run)
    X = (runs.obj - runs.transform("mean")) / runs.transform("std")
    kept = table.condition.isin([first, second])
    y = (table.condition[kept] == second).to_numpy(np.int64)
    return Dataset(X[kept].to_numpy(np.float32, copy=True), y, table.run[kept].to_numpy())


def load_development() -> Dataset:
    """Load 2,016 edges of children and adults (Richardson et al. 2018)."""
    data = np.load(_get_path("development/connectomes.npz"))
    return Dataset(data["X"], (data["y"] == "child").astype(np.int64))


def load_ages() -> Dataset:
    """Load 2,016 edges of 155 participants, labelled by age (Richardson et al. 2018)."""
    data = np.load(_get_path("development/ages.npz"))
    return Dataset(data["X"], data["age"])


def load_abide_sites() -> Dataset:
    """Load PITT and OLIN (Di Martino et al. 2014). Imputing their NaN would leak the site."""
    data = np.load(_get_path("abide/connectomes.npz"))
    kept = np.isin(data["site"], ["PITT", "OLIN"]) & np.isfinite(data["X"]).all(axis=1)
    return Dataset(data["X"][kept], (data["site"][kept] == "PITT").astype(np.int64))


@cache
def load_abide_confounds() -> tuple[np.ndarray, pd.DataFrame]:
    """Load 4,950 edges of 20 sites, and the participants' table (Di Martino et al. 2014)."""
    participants = pd.read_csv(_get_path("abide_cc200/participants.tsv"), sep="\t")
    with np.load(_get_path("abide_cc200/connectomes.npz")) as data:
        X = data["X"] * data["scale"].astype(np.float32)
    # One connectome occurs twice, under different participants.
    is_kept = participants.notna().all(axis=1) & ~pd.DataFrame(X[:, :200]).duplicated(keep=False)
    return X[is_kept], participants[is_kept].reset_index(drop=True)


def load_hcp_participants() -> pd.DataFrame:
    return pd.read_csv(_get_path("hcp/participants.tsv"), sep="\t")


def load_hcp_space() -> neuro.EdgeSpace:
    """Load the edges of the Shen atlas, with its ten networks (Shen et al. 2013)."""
    table, volume = _get_path("hcp/shen268_dseg.tsv"), _get_path("hcp/shen268.nii.gz")
    return neuro.EdgeSpace(neuro.Atlas.from_files(volume, table), order="tril")


def load_hcp_tasks() -> Dataset:
    """Load social cognition and working memory, 674 × 35,778 edges (Van Essen et al. 2013)."""
    X = np.concatenate([_load_hcp_edges("social"), _load_hcp_edges("working_memory")])
    subjects = np.tile(np.arange(len(X) // 2), 2)
    return Dataset(X, np.repeat([0, 1], len(X) // 2), subjects)


def load_hcp_sex() -> Dataset:
    """Load 337 working-memory connectomes, labelled by sex (Van Essen et al. 2013)."""
    is_male = load_hcp_participants().sex == "M"
    return Dataset(_load_hcp_edges("working_memory"), is_male.to_numpy(np.int64))


def _load_hcp_edges(task: str) -> np.ndarray:
    with np.load(_get_path("hcp/connectomes.npz")) as data:
        return data[task] * data["scale"].astype(np.float32)


def _get_path(name: str) -> Path:
    return Path(os.environ["TORCH_BOCSOR_DATA"]) / name
