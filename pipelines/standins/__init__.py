"""Small models and image sets that recipes name as `standin:NAME`.

Each is written to the cache in an ordinary layout, and stages load it as they load SD1.5.
"""

from collections.abc import Iterable
from pathlib import Path

from scadapter.configs.keys import leaves
from scadapter.configs.locations import STANDIN, standins_folder
from scadapter.data.storage.files import atomic
from scadapter.data.storage.locks import lock
lazy from scadapter.pipelines.standins.builders import build

DEMO, PAINTER, STYDIFF = (Path(__file__).parent / name for name in ("demo", "painter", "stydiff"))


def ensure_standins(settings: Iterable[object]) -> None:
    """Build each stand-in that one of these values names, unless it is in the cache."""
    named = (v for v in leaves(list(settings)) if isinstance(v, str) and v.startswith(STANDIN))
    for name in sorted({value.removeprefix(STANDIN).partition("/")[0] for value in named}):
        folder = standins_folder() / name
        if folder.exists():
            continue
        with lock(standins_folder(), "build", wait=True):
            if not folder.exists():
                with atomic(folder) as partial:
                    build(name, partial)
