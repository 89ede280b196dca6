"""What the data stages leave for later ones: picks, styles, renderings and withheld images."""

from pathlib import Path
from typing import Any, NamedTuple

lazy import torch

from scadapter.configs.errors import UserError
from scadapter.data.datasets.captions import Medium
from scadapter.data.datasets.renderings import Rendering, Renderings
from scadapter.data.storage.files import check_version, read_json
from scadapter.data.storage.shards import RENDERINGS, Meta, Shards
from scadapter.models.diffusion.renderers import PreparedStyle
from scadapter.pipelines.runtime.context import Context
from scadapter.pipelines.runtime.run_files import LORA, PICKS, REJECTED, STYLE, WITHHELD

STYLE_VERSION, WITHHELD_VERSION = 2, 1


class WithheldImages(NamedTuple):
    """What one training stage must pass over."""

    reserved: list[str]  # The perceptual hashes of the images that the run is scored on.
    images: dict[str, dict[str, list[str]]]  # Their copies' keys, by source stage and by shard.
    # By source stage, those keys that this stage has passed over from its first step.
    throughout: dict[str, list[str]]

    def keys_in(self, stage: str) -> set[str]:
        return {*keys for keys in self.images[stage].values()}


def read_withheld(folder: Path) -> WithheldImages:
    """What `withhold` wrote into a stage's `folder`."""
    document = read_json(folder / WITHHELD)
    check_version(document, WITHHELD_VERSION, folder / WITHHELD)
    return WithheldImages(*(document[field] for field in WithheldImages._fields))


def read_media(run: Path) -> dict[str, Medium]:
    """Whether each pick is a photo or a painting, by its key."""
    return {entry["key"]: entry["kind"] for entry in read_json(run / "curate" / PICKS)["picks"]}


def read_style_record(run: Path, name: str) -> dict[str, Any]:
    path = run / "loras" / name / STYLE
    record = read_json(path)
    check_version(record, STYLE_VERSION, path)
    return record


def read_style(context: Context, name: str) -> PreparedStyle:
    record, lora = read_style_record(context.run, name), context.run / "loras" / name / LORA
    return PreparedStyle(
        lora if lora.exists() else None,
        context.recipe.styles[name].prompt or record.get("trigger", ""),
        torch.tensor(record["direction"]),
        torch.tensor(record["palette"]) if "palette" in record else None,
    )


def training_renderings(context: Context, shards: Shards) -> Renderings:
    """The renderings that passed the filter, in the trained styles, of images not withheld."""
    recipe, rejected = context.recipe, read_json(context.run / "triplets" / REJECTED)["rejected"]
    split, styles = read_withheld(context.folder), set(recipe.trained_styles)
    withheld = {*split.keys_in(stage) for stage in split.images}
    media = read_media(context.run)
    filtered = {
        name for name, style in recipe.styles.items() if style.imitate or not style.uses_lora
    }

    def keep(meta: Meta) -> bool:
        is_withheld = not withheld.isdisjoint(map(meta.get, ("key", "content", "reference")))
        return meta["style"] in styles and meta["key"] not in rejected and not is_withheld

    def medium(row: Rendering) -> str | None:
        """A filtered painting is still a painting, and so no reference for a filtered photo."""
        return media.get(row.content) if row.style in filtered else None

    renderings = Renderings(shards, RENDERINGS, keep, medium)
    if not renderings.targets:
        raise UserError("No style has two renderings to make a triplet of. Raise curate.picks.")
    return renderings
