"""Settings of the manual's site. Build it from the project's root: sphinx-build -W -c docs . build/site"""

import re
import sys
from pathlib import Path

from sphinx.application import Sphinx
from sphinx.util import logging

sys.path.insert(0, str(Path(__file__).parents[1]))

_FIELD = re.compile(r"[a-z]\w*(, \w+)*: ")

project = "memops"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinxarg.ext"]
root_doc = "docs/index"
include_patterns = ["*.md", "docs/*.md", "memops/starters/*/README.md"]
html_theme = "furo"

smartquotes = False  # it would turn the two hyphens of a flag into a dash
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
        marked += [f"- {line}", ""] if _FIELD.match(line) and marked[-1:] == [""] else [line]
    lines[:] = marked


def _check_settings_page(app: Sphinx) -> None:
    from docs import make_reference

    if make_reference.PAGE.read_text(encoding="utf-8") != make_reference.page():
        logging.getLogger(__name__).warning("docs/settings.md is out of date. Run: python -m docs.make_reference")


def setup(app: Sphinx) -> None:
    app.connect("autodoc-process-docstring", _keep_layout)
    app.connect("builder-inited", _check_settings_page)
