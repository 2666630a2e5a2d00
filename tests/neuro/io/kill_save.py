"""Kill a save before each of its file operations: ``kill_save.py ROOT OLD NEW``.

Each numbered directory in ROOT is the state after one SIGKILL; the last save runs to completion.
The file system rejects links and permission changes, as network shares and exFAT do.
"""

import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

import neuro
from tests.neuro.helpers import make_label_table, make_line_image

OPERATIONS = ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir")
REJECTED_OPERATIONS = ("os.symlink", "os.link", "os.chmod")
DATA = Path(__file__).parents[1] / "data"


def make_example_map(name):
    table = make_label_table("ABC", lobe=list("aab"))
    atlas = neuro.Atlas.from_files(make_line_image([1, 2, 3]), table)
    if name == "edges":
        return neuro.EdgeSpace(atlas, "tril").map([1, 2, 3])
    return neuro.RegionSpace(atlas).map([7, 8, 9])


def save_until_killed(kill_index, brain, directory):
    counter = itertools.count()

    def audit_operation(event, arguments):
        if event in REJECTED_OPERATIONS:
            raise PermissionError(f"{event} is not supported")
        is_unrelated = event == "open" and str(directory) not in str(arguments[0])
        if event in OPERATIONS and not is_unrelated and next(counter) == kill_index:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(audit_operation)
    brain.save(directory, overwrite=True)


def main(root, old, new):
    start = root / "start"
    start.mkdir()
    (start / "notes.txt").write_text("mine")
    if old.startswith("saved_"):
        shutil.copytree(DATA / old, start, dirs_exist_ok=True)
    elif old != "nothing":
        make_example_map(old).save(start)
    brain = make_example_map(new)
    brain.save(root / "expected")
    for kill_index in range(1000):
        directory = shutil.copytree(start, root / str(kill_index))
        child = os.fork()
        if not child:
            save_until_killed(kill_index, brain, directory)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status != -signal.SIGKILL:
            break
    return status


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2], sys.argv[3]))
