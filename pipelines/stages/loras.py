"""One PEFT LoRA for each style: loaded, or trained on examples.

Each style gets a folder with `style.json`, and where it has them, its LoRA and its examples.
"""

import contextlib
import functools
import logging
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import lightning
import torch
from peft import LoraConfig, get_peft_model_state_dict
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor
from torch.utils.data import default_collate

from scadapter.configs.errors import UserError
from scadapter.configs.schema import Loras, Sampling
from scadapter.data.batches import LatentShape
from scadapter.data.buckets import Buckets
from scadapter.data.captions import subject
from scadapter.data.files import atomic, check_version, read_json, write_csv, write_json
from scadapter.data.grouping import in_batches
from scadapter.data.images import to_jpeg
from scadapter.data.order import Stream
from scadapter.data.pixels import to_image, to_tensor
from scadapter.data.seeds import derive_rng, derive_seed
from scadapter.data.sheets import contact_sheet
from scadapter.data.views import Views
from scadapter.models import hub
from scadapter.models.backbone import Backbone, encode_moments
from scadapter.models.losses import Noised, denoising_loss
from scadapter.models.palette import mean_palette
from scadapter.models.sampling import Draw, sample, seeded
from scadapter.pipelines.embedding import Embedder
from scadapter.pipelines.running import stopping
from scadapter.pipelines.running.context import Context
from scadapter.pipelines.stages.examples import (
    Example,
    find_examples,
    plain_examples,
    style_direction,
)
from scadapter.pipelines.trainers import Loader, Trainer
from scadapter.pipelines.training.loss_scale import LossScale

log = logging.getLogger(__name__)
VERSION = 2
WEIGHTS = "pytorch_lora_weights.safetensors"  # The name that diffusers looks for.
# The prompt of a style that has none, or guidance would have nothing to add. Its rare token means
# nothing to the backbone, so all that it calls up is what the LoRA has learnt.
TRIGGER = "sks style"
_LAYERS = ["to_q", "to_k", "to_v", "to_out.0"]
_VIEWS = 2
_SAMPLES = 16  # Pictures that a style without examples draws, to show its palette.
_SAMPLING = Sampling(steps=15, guidance=3, scheduler="dpm++", control="none")


class PreparedStyle(NamedTuple):
    """What `triplets` needs to render a style with diffusion."""

    lora: Path | None
    prompt: str
    direction: Tensor
    palette: Tensor | None


def read_style(context: Context, name: str) -> PreparedStyle:
    """A style of version 1 has no trigger and no palette, and is rendered as it was trained."""
    folder = context.run / "loras" / name
    record = read_json(folder / "style.json")
    check_version(record, VERSION, folder / "style.json")
    return PreparedStyle(
        folder / WEIGHTS if (folder / WEIGHTS).exists() else None,
        context.recipe.styles[name].prompt or record.get("trigger", ""),
        torch.tensor(record["direction"]),
        torch.tensor(record["palette"]) if "palette" in record else None,
    )


def style_prompt(prompt: str, caption: str, style_words: tuple[str, ...]) -> str:
    """The style comes first, where a long caption cannot push it past the last token."""
    return ", ".join(filter(None, [prompt, subject(caption, style_words)]))


def work(context: Context) -> None:
    embedder, backbone = Embedder(context), functools.cache(context.load_backbone)
    names = list(context.recipe.styles)
    for name in context.pending(names, lambda n: (context.folder / n).exists(), "styles"):
        with atomic(context.folder / name) as folder:
            folder.mkdir()
            _prepare_style(context, name, folder, embedder, backbone)


def finish(context: Context) -> dict[str, Any]:
    rows = []
    for name in context.recipe.styles:
        record = read_json(context.folder / name / "style.json")
        rows.append((name, record["origin"], record["examples"]))
    context.tracker.table("styles", ("style", "origin", "examples"), rows)
    return {"styles": {name: {"origin": origin, "examples": n} for name, origin, n in rows}}


def _prepare_style(
    context: Context, name: str, folder: Path, embedder: Embedder, backbone: Callable[[], Backbone]
) -> None:
    style, least = context.recipe.styles[name], context.recipe.loras.min_examples
    examples = find_examples(context, name, embedder)
    prompt = style.prompt or TRIGGER
    if style.filter:
        origin = "filter"
    elif style.lora:
        origin = "loaded"
        shutil.copyfile(hub.locate_file(style.lora), folder / WEIGHTS)
    elif not examples or (style.keywords and len(examples) < least):
        origin = "prompt"
        if style.keywords:
            message = "%s: %d examples found and %d needed, so its prompt alone will render it."
            log.warning(message, name, len(examples), least)
    else:
        origin = "trained"
        _train(context, name, prompt, examples, backbone(), folder)
    record: dict[str, Any] = {"version": VERSION, "origin": origin, "examples": len(examples)}
    images = [example.image for example in examples]
    if origin == "trained":
        record["hashes"] = [example.meta["phash"] for example in examples]
    elif not style.filter:
        images = _draw_samples(context, name, backbone(), folder / WEIGHTS)
    if not style.filter:
        record["direction"] = style_direction(context, style, examples, embedder).tolist()
        record["palette"] = mean_palette(map(to_tensor, images)).tolist()
        record |= {} if style.prompt else {"trigger": prompt}
    (folder / "examples.jpg").write_bytes(to_jpeg(contact_sheet(in_batches(images[:64], 8))))
    write_json(folder / "style.json", record, indent=None)


def _draw_samples(context: Context, name: str, backbone: Backbone, lora: Path) -> list[Image.Image]:
    """Some subjects of the source in this style, from pure noise, so no photo lends its colours."""
    recipe, images = context.recipe, list[Image.Image]()
    style = recipe.styles[name]
    metas = [example.meta for example in plain_examples(context)[:_SAMPLES]]
    with contextlib.ExitStack() as stack:
        if lora.exists():
            stack.enter_context(backbone.lora(lora, str(style.lora)))
        for batch in in_batches(metas, recipe.trainer.batch_size):
            stopping.check()
            prompts = [style_prompt(style.prompt, m["caption"], recipe.style_words) for m in batch]
            seeds = seeded([derive_seed(recipe.seed, "palette", name, m["key"]) for m in batch])
            blank = torch.zeros(len(batch), 3, recipe.resolution, recipe.resolution)
            draw = Draw(blank, backbone.encode_text(prompts), seeds)
            images += map(to_image, sample(backbone, _SAMPLING, draw))
    return images


class LoraModule(lightning.LightningModule):
    def __init__(self, backbone: Backbone, settings: Loras) -> None:
        super().__init__()
        self.backbone, self.settings = backbone, settings
        trained = [weight for weight in backbone.unet.parameters() if weight.requires_grad]
        for weight in trained:
            weight.data = weight.data.float()
        self.weights = torch.nn.ParameterList(trained)
        self.losses: list[float] = []
        self.scale = LossScale(self.weights, backbone.dtype == torch.float16)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.weights, self.settings.learning_rate)

    def training_step(self, batch: dict[str, Any]) -> Tensor:
        stopping.check()
        text, shift = self.backbone.encode_text(batch["prompt"]), self.settings.noise_shift
        noised = Noised.drawn(self.backbone, batch["moments"], batch, text, shift)
        loss = denoising_loss(self.backbone, noised).mean()
        self.losses.append(loss.item())
        return self.scale.apply(loss)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        norm = torch.nn.utils.clip_grad_norm_(self.weights, 1.0)
        if self.scale.enabled and self.scale.update(norm.item()):
            self.zero_grad()
        elif not norm.isfinite():
            raise UserError(
                f"A LoRA's loss is not finite at step {self.global_step + 1}. Lower "
                "loras.learning_rate, or in fp16 set trainer.precision=bf16."
            )


def _train(
    context: Context,
    name: str,
    prompt: str,
    examples: list[Example],
    backbone: Backbone,
    folder: Path,
) -> None:
    settings, seed = context.recipe.loras, derive_seed(context.recipe.seed, "lora", name)
    samples = _encode(context, prompt, examples, backbone)
    order = Stream([len(samples)], seed, 1)
    shape = LatentShape(*backbone.latent_shape)

    def load(step: int) -> dict[str, Any]:
        positions = range(step * settings.batch_size, (step + 1) * settings.batch_size)
        rows = [(samples[order[position][1]], derive_rng(seed, position)) for position in positions]
        return default_collate([row | shape.draw(rng, row["frame"]) for row, rng in rows])

    torch.manual_seed(seed)
    config = LoraConfig(r=settings.rank, lora_alpha=settings.rank, target_modules=_LAYERS)
    backbone.unet.add_adapter(config)
    module = LoraModule(backbone, settings)
    trainer = Trainer(context.team.device, max_epochs=1)
    trainer.fit(module, Loader(context, range(settings.steps), load))
    weights = get_peft_model_state_dict(backbone.unet)
    save_file({f"unet.{key}": value.cpu() for key, value in weights.items()}, folder / WEIGHTS)
    write_csv(folder / "metrics.csv", [("step", "loss"), *enumerate(module.losses, 1)])
    backbone.pipe.unload_lora_weights()


def _encode(
    context: Context, prompt: str, examples: list[Example], backbone: Backbone
) -> list[dict[str, Any]]:
    """Square views, so that any of them make a batch."""
    views = Views(Buckets(context.recipe.resolution, 1), context.recipe.seed, _VIEWS)
    samples = []
    for image, meta in examples:
        taken = [views.take(image, meta, number) for number in range(views.count)]
        pixels = torch.stack([to_tensor(view.pixels) for view in taken])
        text = style_prompt(prompt, meta["caption"], context.recipe.style_words)
        for view, moments in zip(taken, encode_moments(backbone.pipe.vae, pixels), strict=True):
            frame = torch.tensor(view.frame)
            samples.append({"moments": moments.cpu(), "frame": frame, "prompt": text})
    return samples
