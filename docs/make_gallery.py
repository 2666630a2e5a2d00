"""Run the code in gallery.md, and save the figures that it shows: ``python docs/make_gallery.py``.

Brainnetome and its mesh are downloaded unless they are in nilearn's data directory
(``NILEARN_DATA``).
"""

import contextlib
import io
import re
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.figure import Figure
from PIL import Image

DOCS_DIRECTORY = Path(__file__).resolve().parent
CODE_AND_IMAGE = re.compile(r"```python\n(.*?)```\s*(?:!\[[^]]*\]\(([^)]*)\))?", re.DOTALL)


def save_png(figure: Figure, path: Path, dpi: int) -> None:
    """Save an optimized RGB PNG. A reduced palette would cause banding in the shading."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=dpi)
    Image.open(buffer).convert("RGB").save(path, optimize=True)


def draw_gallery(output_directory: Path) -> None:
    page = (DOCS_DIRECTORY / "gallery.md").read_text(encoding="utf-8")
    namespace: dict[str, object] = {}
    with tempfile.TemporaryDirectory() as temp_directory, contextlib.chdir(temp_directory):
        for code, image in CODE_AND_IMAGE.findall(page):
            exec(code, namespace)
            if image:
                save_png(plt.gcf(), output_directory / Path(image).name, dpi=150)
                plt.close()


if __name__ == "__main__":
    draw_gallery(DOCS_DIRECTORY / "images")
