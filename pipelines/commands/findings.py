"""A line of `doctor` or of the preflight."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from scadapter.configs.errors import explain

Level = Literal["ok", "warn", "FAIL"]
Outcome = tuple[Level, str]


class Finding(NamedTuple):
    subject: str
    level: Level
    text: str

    def __str__(self) -> str:
        return f"{self.level:<5} {self.subject:<16} " + self.text.replace("\n", "\n" + " " * 23)


def examine(subject: str, check: Callable[[], Outcome]) -> Finding:
    try:
        return Finding(subject, *check())
    except Exception as error:
        if explain(error) is None:
            raise
        return Finding(subject, "FAIL", str(explain(error)))
