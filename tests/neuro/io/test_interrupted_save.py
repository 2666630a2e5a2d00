"""A save that is killed at any step leaves one whole map, and a retry works."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import neuro
from tests.neuro.io.kill_save import make_example_map

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and SIGKILL")


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


def load_values(directory):
    try:
        return neuro.load(directory).values.tolist()
    except FileNotFoundError:
        return None


@pytest.mark.filterwarnings("ignore:Release 0.1.0 saved no mask")
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("edges", "regions"),
        ("regions", "edges"),
        ("nothing", "regions"),
        ("saved_0.2.0/edges", "regions"),
        ("saved_0.1.0/voxels", "regions"),
    ],
)
def test_save_survives_kill_at_any_step(old, new, tmp_path):
    script = ["-m", "tests.neuro.io.kill_save", tmp_path, old, new]
    subprocess.run([sys.executable, *script], cwd=Path(__file__).parents[3], check=True)
    before = read_files(tmp_path / "start")
    after = read_files(tmp_path / "expected") | {"notes.txt": b"mine"}
    values = [load_values(tmp_path / name) for name in ("start", "expected")]
    brain, outcomes = make_example_map(new), []
    for directory in tmp_path.glob("[0-9]*"):
        outcomes.append(values.index(load_values(directory)))
        # The sidecar and the exports that are present all belong to one map.
        others = {item for item in read_files(directory).items() if item[0] != "map.npz"}
        assert others <= before.items() or others <= after.items()
        if outcomes[-1] or old != "nothing":
            with pytest.raises(FileExistsError, match="already contains"):
                brain.save(directory)  # which first completes or discards the killed save
        assert read_files(directory) == [before, after][outcomes[-1]]
        brain.save(directory, overwrite=True)
        assert read_files(directory) == after
        assert all(path.is_file() and not path.is_symlink() for path in directory.iterdir())
    assert min(outcomes.count(0), outcomes.count(1)) > 5


def test_save_serializes_concurrent_calls(tmp_path):
    brains = [make_example_map("edges"), make_example_map("regions")]
    expected = [read_files(brain.save(tmp_path / str(i))) for i, brain in enumerate(brains)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda brain: brain.save(tmp_path / "map", overwrite=True), brains * 4))
    assert read_files(tmp_path / "map") in expected
