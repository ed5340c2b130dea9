"""Settings of the manual's site. Build it from the project's root: sphinx-build -W -c docs . build/site"""

import re

from sphinx.application import Sphinx

_FIELD = re.compile(r"\w+(, \w+)?: ")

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


def _keep_layout(app: object, what: str, name: str, thing: object, options: object, lines: list[str]) -> None:
    """Show a docstring's indented example as code, and its `field: meaning` lines as a list."""
    marked, is_in_example = [], False
    for line in lines:
        if line.startswith("    ") and not is_in_example:
            marked += ["::", ""]
        is_in_example = line.startswith("    ") or (is_in_example and not line)
        marked += [f"- {line}", ""] if _FIELD.match(line) else [line]
    lines[:] = marked


def setup(app: Sphinx) -> None:
    app.connect("autodoc-process-docstring", _keep_layout)
