import os
from pathlib import Path

import pytest

# Tests run in parallel on small problems, where more threads only add contention.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("MPLBACKEND", "Agg")


@pytest.fixture(scope="session")
def real_data():
    directory = os.environ.get("TORCH_BOCSOR_DATA")
    if not directory:
        pytest.skip("set TORCH_BOCSOR_DATA to the directory of real data")
    return Path(directory)
