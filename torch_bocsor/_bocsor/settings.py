"""The options of one BoCSoR call."""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from torch_bocsor._bocsor.scorers import Scorer
from torch_bocsor._utils.distributed import SINGLE_PROCESS, RankInfo

Method = Literal["auto", "exact", "dense", "gradient"]
METHODS = get_args(Method)


@dataclass(frozen=True)
class Settings:
    name: str
    scorer: Scorer
    method: Method
    group_ids: np.ndarray
    """Which features are swapped together: shape (1, features) or (samples, features)."""
    keep_rows: bool = False
    show_progress: bool = False
    rank_info: RankInfo = SINGLE_PROCESS
