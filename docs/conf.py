"""Sphinx settings. The build needs no network, and runs the questions and tutorials."""

import os
import sys
from importlib.metadata import metadata
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent / "_ext"))
os.environ.pop("MPLBACKEND", None)  # with another backend than their own, the pages would show no plots

project = "vae-eval"
author = metadata(project)["Author"]
copyright = author
version = release = metadata(project)["Version"]

extensions = [
    "myst_nb",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx.ext.napoleon",
    "sphinx.ext.viewcode",
    "sphinx_copybutton",
    "from_code",
    "kept_outputs",
]
exclude_patterns = ["_build", "**.ipynb_checkpoints"]

autodoc_typehints = "description"
autodoc_typehints_description_target = "documented_params"
autodoc_member_order = "bysource"
default_role = "literal"
napoleon_custom_sections = ["Returns"]  # prose, not a list of values
napoleon_google_docstring = False
napoleon_use_ivar = True

myst_enable_extensions = ["amsmath", "colon_fence", "deflist", "dollarmath"]
myst_heading_anchors = 3
nb_execution_mode = "auto"
nb_execution_in_temp = True
nb_execution_raise_on_error = True
nb_execution_show_tb = True
nb_execution_timeout = 600
nb_merge_streams = True
nb_output_stderr = "remove"

copybutton_exclude = ".linenos, .gp, .go"
html_theme = "sphinx_book_theme"
html_title = project
html_static_path = ["_static"]
html_css_files = ["custom.css"]
html_theme_options = {"navigation_with_keys": False, "navbar_persistent": []}
