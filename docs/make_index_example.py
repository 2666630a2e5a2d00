"""Run the example in index.md, and save its output: ``python docs/make_index_example.py``."""

import contextlib
import io
import tempfile

import matplotlib.pyplot as plt
from make_gallery import CODE_AND_IMAGE, DOCS_DIRECTORY, save_png

code, _ = CODE_AND_IMAGE.findall((DOCS_DIRECTORY / "index.md").read_text(encoding="utf-8"))[0]
with (
    tempfile.TemporaryDirectory() as temp_directory,
    contextlib.chdir(temp_directory),
    contextlib.redirect_stdout(io.StringIO()) as output,
):
    exec(code, {})
(DOCS_DIRECTORY / "images" / "index-output.txt").write_text(output.getvalue(), encoding="utf-8")
save_png(plt.gcf(), DOCS_DIRECTORY / "images" / "index-connectome.png", dpi=150)
