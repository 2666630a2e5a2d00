"""Configure Sphinx. The tutorials are executed, so their pages show their output and figures."""

import os
import sys
from pathlib import Path

import jupytext
from docutils import nodes
from latex2mathml.converter import convert
from nbformat.v4 import new_markdown_cell
from sphinx.application import Sphinx
from sphinx.writers.html5 import HTML5Translator

project = "torch-bocsor"
copyright = "the torch-bocsor contributors"
sys.path.append(str(Path(__file__).parent))  # for reference.py
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "numpydoc", "reference"]
html_theme = "furo"
html_title = project
html_static_path = ["static"]
html_css_files = ["manual.css"]
html_math_renderer = "mathml"
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
autodoc_typehints = "none"
autodoc_member_order = "bysource"
autodoc_default_options = {"members": True, "inherited-members": True}
numpydoc_show_class_members = False
default_role = "literal"
templates_path = ["_templates"]
toc_object_entries_show_parents = "hide"
exclude_patterns = ["tutorials/downloads"]
nb_execution_mode = "force"
nb_execution_in_temp = True
nb_execution_timeout = 1800  # Without TORCH_BOCSOR_DATA, some tutorials download their scans.
nb_execution_raise_on_error = True
nb_merge_streams = True

KERNEL_SPEC = {"name": "python3", "display_name": "Python 3", "language": "python"}


def write_notebooks(app: Sphinx) -> None:
    """Convert each tutorial to a notebook for download, and to a page that links to it.

    The executed page is unfit for download: it has Sphinx roles, and `nb_merge_streams` duplicates
    its output.
    """
    os.environ.pop("MPLBACKEND", None)  # Notebooks need the inline backend to show figures.
    page_directory = Path(app.srcdir, "tutorials")
    download_directory = page_directory / "downloads"
    download_directory.mkdir(parents=True, exist_ok=True)
    for script in Path(app.srcdir).parent.glob("tutorials/*.py"):
        notebook, file_name = jupytext.read(script), f"{script.stem}.ipynb"
        notebook.metadata = {"kernelspec": KERNEL_SPEC}
        jupytext.write(notebook, download_directory / file_name)
        links = (
            f"Download: {{download}}`script <../../tutorials/{script.name}>`, "
            f"{{download}}`notebook <downloads/{file_name}>`."
        )
        notebook.cells.insert(1, new_markdown_cell(links))
        jupytext.write(notebook, page_directory / file_name)


def write_mathml(translator: HTML5Translator, node: nodes.math | nodes.math_block) -> None:
    """Write a formula as MathML, which browsers render without network access."""
    display = "block" if isinstance(node, nodes.math_block) else "inline"
    translator.body.append(convert(node.astext(), display=display))
    raise nodes.SkipNode


def setup(app: Sphinx) -> None:
    app.add_html_math_renderer("mathml", (write_mathml, None), (write_mathml, None))
    write_notebooks(app)
