"""Dumps, profiles and checks of a step."""

import html
import os
from pathlib import Path

from ._engines import engine_for
from ._graph import Graph


def dump(graph: Graph, path: str | os.PathLike[str], title: str) -> None:
    text = graph.program.dump(engine_for(graph.device), Path(path).suffix.lower(), title)
    Path(path).write_text(text, encoding="utf-8")


def inline_viewer(graph: Graph, title: str) -> str:
    page = html.escape(graph.program.dump(engine_for(graph.device), ".html", title))
    return f'<iframe srcdoc="{page}" sandbox="allow-scripts" style="width: 100%; height: 640px; border: 0"></iframe>'
