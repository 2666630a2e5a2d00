"""A Sphinx extension that selects the members of the API reference, and links names to it."""

import re

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.util.nodes import make_refnode

PACKAGES = ("torch_bocsor", "neuro")

# Members that only other modules of the packages use. All others appear in the reference.
INTERNAL_MEMBERS = {
    "adapt_to_data", "check_column_order", "compute_block_means", "compute_nodes",
    "compute_region_means", "count_features", "describe_features", "extract_features", "findings",
    "format_regions", "from_p_values", "from_saved", "from_state", "get_arrays", "get_atlas",
    "get_cell_grayordinates", "get_cell_regions", "get_cell_surface", "get_cell_volume",
    "get_edge_list", "get_feature_regions", "get_label_volume", "get_layout", "get_name",
    "get_settings", "get_state", "get_surface_labels", "has_centroids", "has_volume", "is_in_mni",
    "normalize_feature_name", "reorient_labels", "separable",
}  # fmt: skip

# The class of each variable name in the manual, so that `space.map` links to a method.
VARIABLE_CLASSES = {
    "atlas": "Atlas",
    "brain": "BrainMap",
    "comparison": "Comparison",
    "space": "EdgeSpace",
    "study": "Study",
    "test": "PermutationResult",
}


def skip_member(app: Sphinx, what: str, name: str, member: object, *_: object) -> bool | None:
    """Omit internal members, those of other libraries, and the fields that Attributes lists."""
    if what == "module":
        return None
    module = getattr(getattr(member, "fget", member), "__module__", None) or ""
    return name[0] == "_" or name in INTERNAL_MEMBERS or not module.startswith(PACKAGES)


def strip_package(name: str) -> str:
    return re.sub(r"^(torch_bocsor\.validation|torch_bocsor|neuro)\.", "", name)


def link_names(app: Sphinx, doctree: nodes.document, docname: str) -> None:
    """Link each public name in inline code, and each class in a docstring's types, to its entry."""
    entries = {
        strip_package(name): entry
        for name, entry in app.env.domains["py"].objects.items()
        if not entry.aliased
    }

    def create_link(name: str, node: nodes.Node) -> nodes.Node:
        owner, _, member = strip_package(name).partition(".")
        owner = VARIABLE_CLASSES.get(owner, owner) if member else owner
        entry = entries.get(f"{owner}.{member}") or entries.get(owner)
        if entry is None or (entry.docname == docname and entry.objtype != "method"):
            return node
        return make_refnode(app.builder, docname, entry.docname, entry.node_id, node)

    for literal in list(doctree.findall(nodes.literal)):
        match = re.fullmatch(r"([\w.]+)(\(.*\)|\[.*)?", literal.astext(), re.DOTALL)
        if match and not isinstance(literal.parent, nodes.reference | nodes.title):
            literal.replace_self(create_link(match[1], literal.deepcopy()))
    for description in doctree.findall(addnodes.desc_content):
        for text in list(description.findall(nodes.Text)):
            if isinstance(text.parent, nodes.classifier | nodes.term):
                words = re.split(r"([A-Z]\w+)", re.sub("[“”]", '"', text.astext()))
                text.parent.replace(text, [create_link(word, nodes.Text(word)) for word in words])


def setup(app: Sphinx) -> None:
    app.connect("autodoc-skip-member", skip_member)
    app.connect("doctree-resolved", link_names)
