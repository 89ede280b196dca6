"""Our own stages and pipeline, on a small run at the recipe's real size."""

import shutil
import statistics
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from PIL import Image

from benchmarks.measuring import ON_GPU, Usage, measured, timed
from benchmarks.plan import PHOTOS, Plan
from scadapter import SCAdapterPipeline
from scadapter.configs.loading import change_recipe
from scadapter.configs.recipe import Recipe
from scadapter.data.imaging.pixels import to_tensor
from scadapter.data.storage.files import write_json
from scadapter.data.storage.shards import RENDERINGS, TRAIN
from scadapter.models.baselines.styleid import StyleID
from scadapter.models.layers.palette import mean_palette
from scadapter.pipelines.evaluation.scoring import square
from scadapter.pipelines.runner.execution import Job, execute
from scadapter.pipelines.runner.planning import select_stages
from scadapter.pipelines.runtime.context import Context
from scadapter.pipelines.runtime.distributed import DistributedContext
from scadapter.pipelines.runtime.run_files import read_metrics
from scadapter.pipelines.runtime.stage_outputs import STYLE_VERSION
from scadapter.pipelines.stages import adapter, encode, extractor, triplets

CAPTION = "The image shows an animal standing on green grass in front of some trees and a blue sky."


class Ours:
    def __init__(self, recipe: Recipe, folder: Path, batch: int) -> None:
        """Its one style is a filter, so that nothing is sampled before the timed work."""
        source, count = folder / "photos", max(2, batch)
        source.mkdir()
        for path in PHOTOS[: count + 2]:
            square(path, recipe.resolution).save(source / path.name)
            (source / f"{path.stem}.txt").write_text(CAPTION)
        rows = 10 if ON_GPU else 1  # Steps in a row of metrics.csv. The first row is not counted.
        small = {
            "styles": dict.fromkeys(recipe.styles) | {"warm": {"filter": "warm"}},
            "curate": {"source": str(source), "held_out": 2},
            "loras": {"examples": 1},
            "triplets": {"partial_share": 0, "keep": {"min_structure": -1, "min_style": -9}},
            "adapter": {"steps": 4 * rows, "log_every": rows, "global_batch_size": batch},
            "trainer": {"devices": 1, "batch_size": batch},
            "wandb": {"mode": "disabled"},
        }
        picks = {"photos": count, "paintings": 0, "zero_shot": False}
        whole = {"sample_images": 0, "crop_probability": 0}  # A crop is no sample at full size.
        self.recipe = change_recipe(
            change_recipe(recipe, small, folder),
            {"curate": {"picks": picks}, "adapter": whole},
            folder,
        )
        self.run, self.batch = folder / "run", batch

    def context(self, stage: str, recipe: Recipe | None = None) -> Context:
        return Context(recipe or self.recipe, self.run, stage)

    def until(self, stage: str) -> None:
        execute(
            Job(self.recipe, self.run, select_stages(self.recipe, until=stage)),
            DistributedContext(),
        )

    def encoding(self) -> tuple[Usage, float]:
        """For each image, with the bytes that it takes in the cache."""
        self.until("encode")
        context = self.context("encode")
        encoder, source = encode.CacheEncoder(context), context.shards("curate")
        (name,), count = source.catalogue(TRAIN), source.count(TRAIN)
        _ = encoder.encoders.vae, encoder.encoders.clip
        size = context.shards().read_index(name).size / count
        return timed(lambda: encoder.encode(source, name), count), size

    def extraction(self, images: list[Image.Image]) -> Usage:
        """CLIP's two passes over `images`, and then the whole `extractor` stage."""
        self.until("extractor")
        clip = encode.CacheEncoder(self.context("encode")).encoders.clip
        pixels = torch.stack(list(map(to_tensor, images)))
        return timed(
            lambda: (clip.features(pixels), extractor.finish(self.context("extractor"))),
            len(images),
        )

    def training(self) -> tuple[Usage, float]:
        """By the stage's own record, with the share of the time that it waited for data."""
        with measured() as usage:
            self.until("adapter")
        rows = read_metrics(self.run / "adapter" / "metrics.csv")[1:]
        usage.runs = tuple(usage.correction / row["samples_per_second"] for row in rows)
        usage.seconds = statistics.median(usage.runs)
        self.until("export")
        shutil.rmtree(self.run / "adapter" / "checkpoints")
        return usage, statistics.median(row["data_wait"] for row in rows)

    def loader_rate(self) -> float:
        """Samples a second in one process, with the tokenizer, the noise and the triplets."""
        longer = change_recipe(
            self.recipe, {"adapter": {"steps": 400, "global_batch_size": 8}}, self.run
        )
        module, threads = (
            adapter.build_module(self.context("adapter", longer)),
            torch.get_num_threads(),
        )
        torch.set_num_threads(1)  # As in a worker.
        rates = []
        for _ in range(5):
            began = time.perf_counter()
            count = sum(len(module.load(step, range(8)).keys) for step in range(400))
            rates.append(count / (time.perf_counter() - began))
        torch.set_num_threads(threads)
        return statistics.median(rates)

    def rendering(self, side: int, prompt: str) -> Usage:
        """The `triplets` stage's own loop, with the filter's scores and the JPEGs."""
        change = {"resolution": side, "styles": {"warm": {"filter": None, "prompt": prompt}}}
        change |= {"trainer": {"batch_size": max(2, self.batch)}}
        context = self.context("triplets", change_recipe(self.recipe, change, self.run))
        source, renderer = context.shards("curate"), triplets.ShardRenderer(context)
        samples = list(source.scan(source.catalogue(TRAIN)))
        _, width = renderer.backbone.controlnet("canny"), renderer.clip.projector.shape[1]
        palette = mean_palette([to_tensor(source.read(samples[0][0]).image())]).tolist()
        prepared = {"version": STYLE_VERSION, "direction": [1.0] * width, "palette": palette}
        write_json(self.run / "loras/warm/style.json", prepared)
        unit = triplets.RenderUnit("timed", RENDERINGS, "warm", samples)
        return timed(lambda: renderer.render(unit), len(samples))

    def styleid(self, content: Image.Image, style: Image.Image) -> Usage:
        """On the same backbone."""
        method = StyleID(self.context("evaluate").load_backbone())

        def transfer() -> None:
            inverted = [method.invert(to_tensor(style), as_style=True)]
            method.transfer(method.invert(to_tensor(content), as_style=False), inverted)

        return timed(transfer)


def our_sampling(export: Path, presets: Sequence[str], plan: Plan) -> dict[str, Usage]:
    """Nothing is reused between calls."""
    pipe, usages = SCAdapterPipeline.from_pretrained(export), {}
    pipe.set_progress_bar_config(disable=True)
    if plan.compiled:
        pipe.compile()
    for name in presets:
        draw = partial(pipe, *plan.pair, preset=name)
        draw(num_inference_steps=1, resolution=64)  # It loads the ControlNet and the LoRA.
        usages[name] = timed(partial(draw, resolution=plan.side), runs=plan.runs)
    return usages
