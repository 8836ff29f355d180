"""Fail the manual's build if the API pages leave out a public name."""

import logging
import re
import sys
from pathlib import Path
from types import ModuleType

import mapjax


def on_post_build(config: dict) -> None:
    pages = Path(config["site_dir"], "api").glob("*.html")
    text = "".join(page.read_text("utf-8") for page in pages)
    described = {_identity(path) for path in re.findall(r'<h2 id="(mapjax[\w.]+)"', text)}
    for path in _public(mapjax):
        if _identity(path) not in described:
            logging.getLogger("mkdocs").warning("No page in docs/api describes %s.", path)


def _public(module: ModuleType) -> list[str]:
    paths = []
    for name in module.__all__:
        item = getattr(module, name)
        paths += _public(item) if isinstance(item, ModuleType) else [f"{module.__name__}.{name}"]
    return paths


def _identity(path: str) -> int:
    """The same for every path to one object."""
    module, name = path.rsplit(".", 1)
    return id(getattr(sys.modules[module], name))
