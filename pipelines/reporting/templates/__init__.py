"""The model card and the report."""

import base64
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2


def figure(value: float | None) -> str:
    return "" if value is None else f"{value:.{3 if abs(value) < 100 else 1}f}"


def interval(bounds: Sequence[float] | None) -> str:
    return " to ".join(map(figure, bounds or ()))


def code(text: str) -> str:
    """Any text as Markdown's inline code, which also fits into a table's cell."""
    text = " ".join(text.split()).replace("|", "\\|")
    return f"{fence(text)} {text} {fence(text)}" if "`" in text else f"`{text}`"


def fence(text: str) -> str:
    """More backticks than `text` has in a row, and at least three."""
    return "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))


def at_chance(score: dict[str, Any]) -> bool:
    """Whether guessing could have given the score."""
    return "chance" in score and (score["interval"] or [score["value"]])[0] <= score["chance"]


def inline(picture: Path) -> str:
    kind = "png" if picture.suffix == ".png" else "jpeg"
    return f"data:image/{kind};base64,{base64.b64encode(picture.read_bytes()).decode()}"


def render_template(name: str, /, **values: Any) -> str:
    """Values are escaped in HTML."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=jinja2.select_autoescape(),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"figure": figure, "interval": interval, "code": code, "fence": fence}
    environment.tests["at_chance"] = at_chance
    return environment.get_template(name).render(values)
