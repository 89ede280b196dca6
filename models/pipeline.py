"""Style transfer with an exported adapter, as a diffusers pipeline."""

import tempfile
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from diffusers import DiffusionPipeline, ImagePipelineOutput
from huggingface_hub import HfApi, snapshot_download

from scadapter.configs.errors import UserError
from scadapter.configs.export import ExportConfig, read_config
from scadapter.configs.schema import Preset
from scadapter.data.grouping import in_batches
from scadapter.data.pixels import to_tensor
from scadapter.models import export
from scadapter.models.backbone import Backbone, allow_many_shapes, assemble, load_backbone
from scadapter.models.controls import Controls, normalised
from scadapter.models.few_steps import remove_few_step_loras
from scadapter.models.masks import Callback
from scadapter.models.methods import load_adapter, load_encoder
from scadapter.models.pictures import Picture, Source
from scadapter.models.precision import choose_dtype
from scadapter.models.rows import make_rows
from scadapter.models.sampling import make_scheduler
from scadapter.models.steering import ImageEncoder, StyleAdapter
from scadapter.models.transfer import Row, Transfer

Given = Source | Picture
_HUB_OPTIONS = {"token", "cache_dir", "local_files_only", "force_download"}  # For the export.
_BASE = ("vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2", "unet", "scheduler")


class SCAdapterPipeline(DiffusionPipeline):
    """For an export of any method, on SD1.5 or SDXL. diffusers' own pipelines do the sampling."""

    model_cpu_offload_seq = "text_encoder->text_encoder_2->image_encoder->adapter->unet->vae"
    _optional_components = ["text_encoder_2", "tokenizer_2"]
    # Not layer by layer: torch's own attention reads the weights of a layer without calling it.
    _exclude_from_cpu_offload = ["image_encoder"]

    settings: ExportConfig
    batch_size = 8  # The most pictures that are sampled at a time.

    def __init__(
        self,
        vae: Any,
        text_encoder: Any,
        tokenizer: Any,
        unet: Any,
        scheduler: Any,
        adapter: StyleAdapter,
        image_encoder: ImageEncoder,
        text_encoder_2: Any = None,
        tokenizer_2: Any = None,
        force_zeros_for_empty_prompt: bool = True,
    ) -> None:
        super().__init__()
        given = locals()
        self.register_modules(
            **{name: given[name] for name in (*_BASE, "adapter", "image_encoder")}
        )
        self.register_to_config(force_zeros_for_empty_prompt=force_zeros_for_empty_prompt)
        self._own_scheduler = scheduler
        self._controlnets: dict[str, Any] = {}  # Loaded when a preset first asks for one.
        self._card: dict[str, bytes] = {}
        self._loaded = True
        adapter.attach(unet)

    @classmethod
    def from_pretrained(
        cls,
        folder: str | Path,
        device: str | torch.device | None = None,
        dtype: torch.dtype | None = None,
        *,
        torch_dtype: torch.dtype | None = None,
        revision: str | None = None,
        use_safetensors: bool = True,  # An export has no other form.
        **models: Any,
    ) -> Self:
        """Load an export, by folder or hub id, and the frozen models that it names.

        They go to the GPU if there is one. `backbone=`, `clip=`, `encoder=`, `vae=`, `canny=` and
        `tile=` name other copies of those models.
        """
        hub_options = {key: models.pop(key) for key in _HUB_OPTIONS & models.keys()}
        if hub_options and not Path(folder).is_dir():
            folder = Path(snapshot_download(str(folder), revision=revision, **hub_options))
        is_id = revision and not Path(folder).is_dir()
        path = export.locate_export(f"{folder}@{revision}" if is_id else folder)
        settings = read_config(path).with_models(models)
        device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        dtype = dtype or torch_dtype or choose_dtype("auto", device)
        return cls.from_pipe(load_backbone(settings.models, device, dtype).pipe, path, **models)

    @classmethod
    def from_pipe(cls, pipe: Any, folder: str | Path, **models: str | Path) -> Self:
        """Load an export into an SD1.5 or SDXL pipeline, whose models and LoRAs are shared.

        `pipe` itself draws what it drew before, and `unload` leaves it exactly as it was.
        """
        path = export.locate_export(folder)
        settings = read_config(path).with_models(models)
        if getattr(pipe, "unet", None) is None:
            raise UserError(f"A {type(pipe).__name__} has no UNet. Use an SD1.5 or SDXL pipeline.")
        encoder = load_encoder(path, settings)
        adapter = load_adapter(path, settings, pipe, encoder)
        parts = {name: getattr(pipe, name, None) for name in _BASE}
        parts["scheduler"] = make_scheduler(settings.sampling.scheduler, pipe.scheduler.config)
        loaded = cls(
            **parts,
            adapter=adapter.to(pipe._execution_device),
            image_encoder=encoder.to(pipe._execution_device),
            force_zeros_for_empty_prompt=pipe.config.get("force_zeros_for_empty_prompt", True),
        )
        loaded.settings, loaded._card = settings, export.read_card(path)
        return loaded

    def unload(self) -> None:
        """Take the adapter out of the UNet."""
        self.adapter.detach(self.unet)
        remove_few_step_loras(self.backbone.pipe)
        self._loaded = False

    def save_pretrained(self, save_directory: str | Path, **options: Any) -> None:
        """Write an export. It names the frozen models, and does not hold them."""
        weights = self.adapter.state_dict() | self.image_encoder.trained()
        if any(tensor.is_meta for tensor in weights.values()):
            raise UserError("The weights are offloaded. Save before enable_sequential_cpu_offload.")
        export.write_export(Path(save_directory), self.settings, weights, self._card)
        if options.pop("push_to_hub", False):
            self.push_to_hub(options.pop("repo_id", Path(save_directory).name), **options)

    def push_to_hub(
        self,
        repo_id: str,
        commit_message: str | None = None,
        private: bool | None = None,
        token: str | None = None,
        create_pr: bool = False,
    ) -> Any:
        """Upload the export with its own model card, which diffusers' method would replace."""
        export.check_shareable(self.settings)
        api = HfApi(token=token)
        with tempfile.TemporaryDirectory() as folder:
            self.save_pretrained(folder)
            repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
            return api.upload_folder(
                repo_id=repo_id,
                folder_path=folder,
                commit_message=commit_message,
                create_pr=create_pr,
            )

    @property
    def dtype(self) -> torch.dtype:
        return self.unet.dtype

    def to(self, *arguments: Any, **options: Any) -> Self:
        super().to(*arguments, **options)
        for controlnet in self._controlnets.values():
            controlnet.to(self.unet.device)
        return self

    def compile(self, **options: Any) -> None:
        """Compile the UNet with `torch.compile`. The first picture of each size takes minutes."""
        allow_many_shapes()
        self.unet.compile(**options)

    @property
    def backbone(self) -> Backbone:
        """Made anew each time, since any component may have been replaced or moved."""
        parts = {name: getattr(self, name) for name in _BASE}
        pipe = assemble(parts, self.config.force_zeros_for_empty_prompt)
        return Backbone(pipe, self.settings.models, self._controlnets)

    def prepare(self, picture: Given, resolution: int | None = None) -> Picture:
        """Give the result in a picture's place, and it is encoded once for any number of calls."""
        if isinstance(picture, Picture):
            if resolution in (None, picture.side):
                return picture
            picture = picture.source
        return Picture(picture, resolution or self.settings.resolution)

    @torch.no_grad()
    def __call__(
        self,
        content: Given | Sequence[Given] | None = None,
        style: Given | Sequence[Given] | Sequence[Sequence[Given]] = (),
        *,
        weights: Sequence[float] | None = None,
        omega: float = 1.0,
        content_strength: float = 1.0,
        style_strength: float = 1.0,
        prompt: str | Sequence[str] = "",
        negative_prompt: str | Sequence[str] = "",
        mask: Given | Sequence[Given] | None = None,
        preset: str | None = None,
        num_inference_steps: int | None = None,
        guidance_scale: float | None = None,
        control: str | None = None,
        control_scale: float | None = None,
        resolution: int | None = None,
        width: int | None = None,
        height: int | None = None,
        num_images_per_prompt: int = 1,
        seed: int = 0,
        generator: torch.Generator | Sequence[torch.Generator] | None = None,
        callback_on_step_end: Callback | None = None,
        callback_on_step_end_tensor_inputs: Sequence[str] = ("latents",),
        output_type: str = "pil",
        return_dict: bool = True,
    ) -> Any:
        """Each `content` in the `style` of one reference, or of several by their `weights`.

        `omega` goes from the content's own look (0) to the reference's (1). A result has its
        content's size. docs/stylize.md describes every argument.
        """
        if output_type not in ("pil", "np", "pt"):
            raise UserError(f"output_type is {output_type}. It must be pil, np or pt.")
        rows, transfer = self._plan(locals())
        if callback_on_step_end:
            transfer.options["callback_on_step_end"] = callback_on_step_end
            inputs = getattr(
                callback_on_step_end, "tensor_inputs", callback_on_step_end_tensor_inputs
            )
            transfer.options["callback_on_step_end_tensor_inputs"] = sorted({"latents", *inputs})
        made: dict[int, Any] = {}
        for numbers in in_batches(list(rows), self.batch_size, lambda n: _kind(rows[n])):
            batch = [rows.pop(number) for number in numbers]  # A content's features may be large.
            made |= zip(
                numbers,
                map(transfer.finish, batch, transfer.sample(batch), strict=True),
                strict=True,
            )
        self.maybe_free_model_hooks()
        if hasattr(self.unet, "_hf_hook"):  # Offloaded.
            for controlnet in self._controlnets.values():
                controlnet.to("cpu")
        images = _as_output([made[number] for number in sorted(made)], output_type)
        return ImagePipelineOutput(images) if return_dict else (images,)

    @torch.no_grad()
    def image_prompt(
        self,
        content: Given | None = None,
        style: Given | Sequence[Given] = (),
        *,
        weights: Sequence[float] | None = None,
        omega: float = 1.0,
        content_strength: float = 1.0,
        style_strength: float = 1.0,
        guided: bool = True,
    ) -> dict[str, Any]:
        """`cross_attention_kwargs` for any diffusers pipeline that shares this one's UNet.

        `guided` says whether that pipeline will be called with a guidance scale above 1.
        """
        rows, transfer = self._plan(_DEFAULTS | locals())
        return transfer.steer(list(rows.values()), guided)

    def _plan(self, arguments: dict[str, Any]) -> tuple[dict[int, Row], Transfer]:
        if not self._loaded:
            raise UserError("The adapter has been unloaded. Load it again with from_pipe.")
        self.adapter.attach(self.unet)  # Attention slicing and the like replace its processors.
        controls = Controls(**{one.name: arguments[one.name] for one in fields(Controls)})
        preset: Preset = controls.applied_to(self.settings.preset(controls.preset))
        # A few-step LoRA has been distilled for its own scheduler.
        replaced = self.scheduler is not self._own_scheduler and not preset.lora
        side = controls.resolution or self.settings.resolution
        rows = make_rows(
            arguments, controls, lambda one: self.prepare(one, controls.resolution), side
        )
        return dict(enumerate(rows)), Transfer(
            self.backbone,
            self.adapter,
            self.image_encoder,
            preset,
            controls,
            normalised(arguments["weights"], len(rows[0].styles)),
            self.scheduler if replaced else None,
            {"leave": False, "disable": None} | getattr(self, "_progress_bar_config", {}),
        )


def load_pipeline(
    folder: Path, precision: str, device: torch.device, **models: Any
) -> SCAdapterPipeline:
    """As the commands use it: in a precision that is given by name, and without a bar."""
    dtype = choose_dtype(precision, device)
    pipe = SCAdapterPipeline.from_pretrained(folder, device, dtype, **models)
    pipe.set_progress_bar_config(disable=True)
    return pipe


_DEFAULTS = dict(SCAdapterPipeline.__call__.__wrapped__.__kwdefaults__)  # type: ignore[attr-defined]


def _kind(row: Row) -> object:
    return row.working_size, bool(row.content), bool(row.mask)


def _as_output(images: list[Any], kind: str) -> Any:
    if kind == "pil":
        return images
    if len({image.size for image in images}) > 1:
        raise UserError(f"Pictures of different sizes cannot be stacked as {kind}. Ask for pil.")
    pixels = torch.stack([to_tensor(image) for image in images])
    return pixels if kind == "pt" else np.moveaxis(pixels.numpy(), 1, -1)
