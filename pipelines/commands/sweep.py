"""`--sweep KEY=A,B,C` as the variants of an ablation."""

import itertools
import math
import re
from collections.abc import Sequence

from scadapter.configs.errors import UserError
from scadapter.configs.loading import parse_override
from scadapter.data.seeds import derive_seed

type Variants = dict[str, list[dict[str, object]]]  # By name, the changes to make in turn.


def sweep_variants(variants: Variants, sweeps: Sequence[str], most: int) -> Variants:
    """Every combination of one value from each sweep, with each of the `variants`, if any."""
    axes = list(map(_settings, sweeps))
    if math.prod(map(len, axes)) > most:
        raise UserError(f"That sweep has over {most:,} runs. Give it fewer values.")
    return {
        " ".join(filter(None, [name, *settings])): [*changes, *map(parse_override, settings)]
        for name, changes in (variants or {"": []}).items()
        for settings in itertools.product(*axes)
    }


def _settings(sweep: str) -> list[str]:
    """A comma within brackets belongs to a list."""
    key, _, text = sweep.partition("=")
    values = [value.strip() for value in re.findall(r"(?:\[[^\]]*\]|[^,])+", text)]
    if not key or not any(values):
        raise UserError(
            f"Cannot read --sweep {sweep}. Write it as adapter.learning_rate=1e-4,3e-4."
        )
    return [f"{key}={value}" for value in dict.fromkeys(filter(None, values))]


def folder_name(variant: str) -> str:
    """A name that is safe as it is stays so. Any other gets a digest, which keeps it apart."""
    safe = re.sub(r"[^\w.=+-]+", "_", variant, flags=re.ASCII)[:100]
    return safe if safe == variant else f"{safe}-{derive_seed(variant) % 16**6:06x}"
