"""The surface figure: from vertex labels on a mesh to pixels and outlines."""
