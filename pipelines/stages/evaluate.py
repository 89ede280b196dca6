"""Transfer styles between held-out images with the export, score the results, and report."""

import base64
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from scadapter.configs.loading import dump_recipe
from scadapter.configs.locations import STANDIN
from scadapter.configs.schema import ORIGINAL
from scadapter.data.files import atomic, write_bytes, write_json
from scadapter.data.images import load_image, to_jpeg
from scadapter.data.pixels import to_image, to_tensor
from scadapter.data.renderings import Renderings
from scadapter.data.seeds import derive_seed
from scadapter.data.shards import HELD_OUT
from scadapter.data.sheets import contact_sheet
from scadapter.models.controls import Controls
from scadapter.models.metrics import nearest_look, structure_similarity
from scadapter.models.pipeline import SCAdapterPipeline
from scadapter.models.precision import choose_dtype
from scadapter.pipelines.running.context import Context
from scadapter.pipelines.running.folder import REPORT
from scadapter.pipelines.running.records import read_counts
from scadapter.pipelines.templates import render_template
from scadapter.pipelines.trainers import Predictor, in_batches

_SHOWN = 6  # Contents on the sheet and in the report.
_EXTRACTOR_SCORES = {
    "silhouette_style": "Cosine silhouette of S(I) by style, on held-out renderings.",
    "silhouette_clip": "The same for the raw embedding.",
    "retrieval_content": "Share of restyled held-out images that C(I) matches to their original.",
    "retrieval_clip": "The same for the raw embedding.",
}


class Protocol:
    """Each content takes each look from a rendering of another held-out image."""

    def __init__(self, context: Context) -> None:
        self.shards, self.folder = context.shards("triplets"), context.folder / "images"
        self.renderings = Renderings(self.shards, HELD_OUT)
        self.contents = self.renderings.contents[: context.recipe.evaluate.contents]
        self.looks = context.recipe.looks

    def rendering(self, content: str, look: str) -> Image.Image:
        return self.shards.read(self.renderings.get(content, look).place).image()

    def reference(self, content: str, look: str) -> Image.Image:
        everyone = self.renderings.contents
        offset = 1 + self.looks.index(look) % (len(everyone) - 1)
        return self.rendering(everyone[(everyone.index(content) + offset) % len(everyone)], look)

    def path(self, content: str, look: str) -> Path:
        return self.folder / f"{content}_stylized_{look}.png"

    def result(self, content: str, look: str) -> Image.Image:
        return load_image(self.path(content, look)).image


class Stylizer(Predictor):
    @cached_property
    def pipe(self) -> SCAdapterPipeline:
        device = self.context.team.device
        dtype = choose_dtype(self.context.recipe.trainer.precision, device)
        return SCAdapterPipeline.from_pretrained(self.context.run / "export", device, dtype)

    def predict_step(self, batch: tuple[Tensor, list[Image.Image], int]) -> list[Image.Image]:
        pixels, references, seed = batch
        styles = torch.stack([self.pipe.style_of(reference) for reference in references])[:, None]
        sampling, controls = self.pipe.config.sampling, Controls(seed=seed)
        return list(
            map(to_image, self.pipe.transfer(pixels, styles, None, 1.0, sampling, controls))
        )


def work(context: Context) -> None:
    protocol, stylizer = Protocol(context), Stylizer(context)

    def is_done(content: str) -> bool:
        return all(protocol.path(content, look).exists() for look in protocol.looks)

    def load(item: tuple[str, list[str]]) -> tuple[Tensor, list[Image.Image], int]:
        content, looks = item
        references = [protocol.reference(content, look) for look in looks]
        seed = derive_seed(context.recipe.seed, "evaluate", content)
        return to_tensor(protocol.rendering(content, ORIGINAL)), references, seed

    groups = in_batches(protocol.looks, context.recipe.trainer.batch_size)
    for content in context.pending(protocol.contents, is_done, "contents"):
        batches = stylizer.over([(content, looks) for looks in groups], load)
        results = (image for batch in batches for image in batch)
        for look, image in zip(protocol.looks, results, strict=True):
            with atomic(protocol.path(content, look)) as partial:
                image.save(partial)


def finish(context: Context) -> dict[str, Any]:
    protocol = Protocol(context)
    scores = _score(protocol)
    held_out = read_counts(context.run, "extractor")["held_out"]
    for name, method in _EXTRACTOR_SCORES.items():
        restyled_only = len(protocol.renderings.contents) * name.startswith("retrieval")
        count = len(protocol.renderings.rows) - restyled_only
        scores[name] = {"value": held_out[name], "n": count, "method": method}
    write_json(context.folder / "metrics.json", scores)
    _write_report(context, protocol, scores)
    rows = [(name, *entry.values()) for name, entry in scores.items()]
    context.tracker.table("scores", ("score", "value", "n", "method"), rows)
    context.tracker.image("transfers", context.folder / "sheet.jpg")
    return {name: entry["value"] for name, entry in scores.items()}


def _score(protocol: Protocol) -> dict[str, dict[str, Any]]:
    hits, structures, chance = [], [], 1 / len(protocol.looks)
    for content in protocol.contents:
        truths = torch.stack([to_tensor(protocol.rendering(content, k)) for k in protocol.looks])
        results = torch.stack([to_tensor(protocol.result(content, k)) for k in protocol.looks])
        hits += [nearest_look(result, truths) == look for look, result in enumerate(results)]
        structures += structure_similarity(truths[:1].expand_as(results), results).tolist()
    return {
        "right_look": {
            "value": sum(hits) / len(hits),
            "n": len(hits),
            "method": "Share of held-out transfers that lie nearest, in RGB distance, to the "
            f"content's own rendering in the reference's look. Chance is {chance:.3f}.",
        },
        "structure": {
            "value": sum(structures) / len(structures),
            "n": len(structures),
            "method": "Correlation of the edge maps of result and content. Noise scores 0.",
        },
    }


def _write_report(context: Context, protocol: Protocol, scores: dict[str, Any]) -> None:
    side = min(256, max(96, context.recipe.resolution))
    rows: list[list[Image.Image | None]] = []
    transfers = []
    for content in protocol.contents[:_SHOWN]:
        original = protocol.rendering(content, ORIGINAL)
        pairs = [
            (protocol.reference(content, k), protocol.result(content, k)) for k in protocol.looks
        ]
        rows.append([original, *(_with_inset(result, reference) for reference, result in pairs)])
        for look, pair in zip(protocol.looks, pairs, strict=True):
            strip = to_jpeg(contact_sheet([[original, *pair]], side=side), quality=85)
            transfers.append((look, base64.b64encode(strip).decode()))
    sheet = contact_sheet(rows, ["content", *protocol.looks], side)
    write_bytes(context.folder / "sheet.jpg", to_jpeg(sheet))
    page = render_template(
        REPORT,
        name=context.run.name,
        stand_in=context.recipe.models.backbone.startswith(STANDIN),
        scores=scores,
        transfers=transfers,
        renderings=base64.b64encode((context.run / "triplets" / "sheet.jpg").read_bytes()).decode(),
        recipe=dump_recipe(context.recipe),
    )
    write_bytes(context.run / REPORT, page.encode(errors="replace"))


def _with_inset(result: Image.Image, reference: Image.Image) -> Image.Image:
    """The result's centre square, with the reference small in a corner."""
    side = min(result.size)
    square = contact_sheet([[result]], side=side, gap=0)
    inset = contact_sheet([[reference]], side=side // 3, gap=1)
    square.paste(inset, (0, side - inset.height))
    return square
