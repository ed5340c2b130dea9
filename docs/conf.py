"""Settings of the manual's site. Build it from the project's root: sphinx-build -W -c docs . build/site"""

project = "memops"
extensions = ["myst_parser", "sphinx.ext.autodoc"]
root_doc = "docs/index"
include_patterns = ["*.md", "docs/*.md", "memops/starters/*/README.md"]
html_theme = "furo"

myst_heading_anchors = 4
default_role = "code"  # docstrings quote names in backticks, as Markdown does
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
autodoc_default_options = {"members": True}
