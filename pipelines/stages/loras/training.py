"""Training one style's LoRA on its examples."""

from pathlib import Path
from typing import Any

import lightning
import torch
from peft import LoraConfig, get_peft_model_state_dict
from safetensors.torch import save_file
from torch import Tensor
from torch.utils.data import default_collate

from scadapter.configs.errors import UserError
from scadapter.configs.triplets import LorasConfig
from scadapter.data.datasets.captions import style_prompt
from scadapter.data.datasets.order import ShuffledOrder
from scadapter.data.datasets.triplets import LatentShape
from scadapter.data.imaging.buckets import Buckets
from scadapter.data.imaging.pixels import to_tensor
from scadapter.data.imaging.views import Views
from scadapter.data.seeds import derive_rng, derive_seed
from scadapter.data.storage.files import write_csv
from scadapter.models.diffusion.backbone import Backbone, encode_moments
from scadapter.models.diffusion.noising import NoisedBatch, denoising_loss
from scadapter.pipelines.runtime import stopping
from scadapter.pipelines.runtime.context import Context
from scadapter.pipelines.runtime.run_files import LORA
from scadapter.pipelines.runtime.trainers import BatchLoader, Trainer
from scadapter.pipelines.stages.loras.examples import Example
from scadapter.pipelines.training.loss_scale import LossScale

_LAYERS = ["to_q", "to_k", "to_v", "to_out.0"]
_VIEWS = 2


class LoraModule(lightning.LightningModule):
    def __init__(self, backbone: Backbone, settings: LorasConfig) -> None:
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
        noised = NoisedBatch.drawn(self.backbone, batch["moments"], batch, text, shift)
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


def train_lora(
    context: Context,
    name: str,
    prompt: str,
    examples: list[Example],
    backbone: Backbone,
    folder: Path,
) -> None:
    settings, seed = context.recipe.loras, derive_seed(context.recipe.seed, "lora", name)
    samples = _encode(context, name, prompt, examples, backbone)
    order = ShuffledOrder([len(samples)], seed, 1)
    shape = LatentShape(*backbone.latent_shape)

    def load(step: int) -> dict[str, Any]:
        positions = range(step * settings.batch_size, (step + 1) * settings.batch_size)
        rows = [(samples[order[position][1]], derive_rng(seed, position)) for position in positions]
        return default_collate([row | shape.draw(rng, row["frame"]) for row, rng in rows])

    torch.manual_seed(seed)
    config = LoraConfig(r=settings.rank, lora_alpha=settings.rank, target_modules=_LAYERS)
    backbone.unet.add_adapter(config)
    module = LoraModule(backbone, settings)
    trainer = Trainer(context.dist.device, max_epochs=1)
    trainer.fit(module, BatchLoader(context, range(settings.steps), load))
    weights = get_peft_model_state_dict(backbone.unet)
    save_file({f"unet.{key}": value.cpu() for key, value in weights.items()}, folder / LORA)
    write_csv(folder / "metrics.csv", [("step", "loss"), *enumerate(module.losses, 1)])
    backbone.pipe.unload_lora_weights()


def _encode(
    context: Context, name: str, prompt: str, examples: list[Example], backbone: Backbone
) -> list[dict[str, Any]]:
    """The latents and prompt of each example's views. They are square, so any make a batch."""
    views = Views(Buckets(context.recipe.resolution, 1), context.recipe.seed, _VIEWS)
    samples = []
    for image, meta in examples:
        taken = [views.take(image, meta, number) for number in range(views.count)]
        pixels = torch.stack([to_tensor(view.pixels) for view in taken])
        text = style_prompt(prompt, meta["caption"], context.recipe.styles[name].keywords)
        for view, moments in zip(taken, encode_moments(backbone.pipe.vae, pixels), strict=True):
            time_ids = torch.tensor(view.time_ids)
            samples.append({"moments": moments.cpu(), "frame": time_ids, "prompt": text})
    return samples
