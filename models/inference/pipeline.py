"""Style transfer with an exported adapter, as a diffusers pipeline."""

import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from diffusers import DiffusionPipeline, ImagePipelineOutput
from huggingface_hub import HfApi, snapshot_download

from scadapter.configs.errors import UserError
from scadapter.configs.export import ExportConfig, read_config
from scadapter.data.grouping import in_batches
from scadapter.data.imaging.pixels import to_tensor
from scadapter.models.diffusion.adapter_loading import load_adapter, load_encoder
from scadapter.models.diffusion.adapters import ImageEncoder, StyleAdapter
from scadapter.models.diffusion.backbone import Backbone, allow_many_shapes, load_backbone
from scadapter.models.diffusion.caching import unet_blocks
from scadapter.models.diffusion.few_step_lora import remove_few_step_loras
from scadapter.models.diffusion.precision import choose_dtype
from scadapter.models.diffusion.pretrained import assemble
from scadapter.models.diffusion.sampling import make_scheduler, sampling_batch
from scadapter.models.inference.input_images import ImageSource, InputImage
from scadapter.models.inference.masks import Callback
from scadapter.models.inference.options import TransferOptions, normalised
from scadapter.models.inference.requests import Request, make_requests
from scadapter.models.inference.transfer import prepare_conditioning, sample_transfers
from scadapter.models.loading import export

log = logging.getLogger(__name__)
Given = ImageSource | InputImage
_HUB_OPTIONS = {"token", "cache_dir", "local_files_only", "force_download"}  # For the export.
_BASE = ("vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2", "unet", "scheduler")


class SCAdapterPipeline(DiffusionPipeline):
    """Style transfer with an export of any method, on SD1.5 or SDXL."""

    model_cpu_offload_seq = "image_encoder->adapter->text_encoder->text_encoder_2->unet->vae"
    _optional_components = ["text_encoder_2", "tokenizer_2"]
    # Not layer by layer: torch's own attention reads the weights of a layer without calling it.
    _exclude_from_cpu_offload = ["image_encoder"]

    settings: ExportConfig
    batch_size = 8  # The most pictures that are sampled at a time. Above 512 px they are fewer.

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
        self._remarks: set[str] = set()  # Each is made once.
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
        use_safetensors: bool = True,
        **models: Any,
    ) -> Self:
        """Load an export, and the frozen models that it names.

        Args:
            folder, revision: The export's folder, or its hub id and a branch or commit.
            device: By default the GPU, if there is one.
            dtype, torch_dtype: Either sets the backbone's. By default bf16 on a GPU that has it.
            use_safetensors: Has no effect, since an export has no other form.
            models: Each key of a recipe's `models`, such as `backbone` or `vae`, names another
                copy of that. `token`, `cache_dir`, `local_files_only` and `force_download` go
                to the hub.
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
        """Load an export into a pipeline, which goes on drawing what it drew before.

        Args:
            pipe: An SD1.5 or SDXL pipeline. Its models and LoRAs are shared, not copied.
            folder, models: As in `from_pretrained`.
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
        """Take the adapter out of the UNet, which is then exactly as it was."""
        self.adapter.detach(self.unet)
        remove_few_step_loras(self.backbone.pipe)
        self._loaded = False

    def save_pretrained(
        self, save_directory: str | Path, overwrite: bool = False, **options: Any
    ) -> None:
        """Write an export to `save_directory`. It names the frozen models, and does not hold them.

        It replaces another adapter only with `overwrite`. With `push_to_hub=True`, the other
        `options` are those of `push_to_hub`.
        """
        weights = self.adapter.state_dict() | self.image_encoder.trained()
        if any(tensor.is_meta for tensor in weights.values()):
            raise UserError("The weights are offloaded. Save before enable_sequential_cpu_offload.")
        export.write_export(Path(save_directory), self.settings, weights, self._card, overwrite)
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
        """Upload the export with its own model card, which diffusers' method would replace.

        `repo_id`, `commit_message`, `private`, `token` and `create_pr` are as in huggingface_hub.
        """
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
        """Move or cast the models. The `arguments` and `options` are those of diffusers' `to`."""
        super().to(*arguments, **options)
        for controlnet in self._controlnets.values():
            controlnet.to(self.unet.device)
        return self

    def compile(self, **options: Any) -> None:
        """Compile the UNet, with `torch.compile`'s `options`. Each new size then takes minutes.

        Each block is compiled by itself, so that sampling can still share and reuse their results.
        """
        allow_many_shapes()
        for block in unet_blocks(self.unet).values():
            block.compile(**{"dynamic": False} | options)

    @property
    def backbone(self) -> Backbone:
        """The frozen models, gathered anew each time, since any may have been replaced or moved."""
        parts = {name: getattr(self, name) for name in _BASE}
        pipe = assemble(parts, self.config.force_zeros_for_empty_prompt)
        return Backbone(pipe, self.settings.models, self._controlnets)

    def prepare(self, picture: Given, resolution: int | None = None) -> InputImage:
        """Wrap a `picture`, so that any number of calls at this `resolution` encode it once."""
        if isinstance(picture, InputImage):
            if resolution in (None, picture.side):
                return picture
            picture = picture.source
        return InputImage(picture, resolution or self.settings.resolution)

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
        """Show each content in the style of one reference, or of a blend of several.

        Args:
            content: A path, a Pillow image or a result of `prepare`, or a list with one for each
                picture. A result has its content's size. Without one, the prompt is drawn.
            style: One reference, a list to blend, or a list of such lists, one for each picture.
            weights: Each reference's part in a blend. By default all are equal.
            omega: From 0, the content's own style, to 1, the reference's.
            content_strength, style_strength: Scale what the adapter adds for each. 0 is off.
            prompt, negative_prompt: One string, or a list with one for each picture.
            mask: White where the picture is restyled, and black where it is kept.
            preset: The name of one of the export's sampling presets.
            num_inference_steps, guidance_scale: These replace the preset's values.
            control, control_scale: So do these: `canny`, `tile`, `grey` or `none`, and its scale.
            resolution: Work at about the area of this square. By default the trained one.
            width, height: The size of a picture that has no content.
            num_images_per_prompt: Copies of each picture, each with the next seed.
            seed, generator: The source of the noise. A generator, or a list of them, comes first.
            callback_on_step_end, callback_on_step_end_tensor_inputs: As in diffusers.
            output_type: `pil`, `np` or `pt`.
            return_dict: If false, return `(images,)` and not an object with `images`.
        """
        if output_type not in ("pil", "np", "pt"):
            raise UserError(f"output_type is {output_type}. It must be pil, np or pt.")
        options = TransferOptions(
            *(omega, content_strength, style_strength, seed, preset, num_inference_steps),
            *(guidance_scale, control, control_scale, resolution),
        )
        settings = options.applied_to(self.settings.preset(preset))
        requests = make_requests(
            lambda one: self.prepare(one, resolution),
            resolution or self.settings.resolution,
            *(content, style, mask, prompt, negative_prompt, (width, height)),
            num_images_per_prompt,
            seed if generator is None else generator,
        )
        weights = normalised(weights, len(requests[0].styles))
        bar = {"leave": False, "disable": None} | getattr(self, "_progress_bar_config", {})
        sampling: dict[str, Any] = {"progress": bar}
        # A few-step LoRA has been distilled for its own scheduler.
        if self.scheduler is not self._own_scheduler and not settings.lora:
            sampling["scheduler"] = self.scheduler
        if callback := callback_on_step_end:
            inputs = getattr(callback, "tensor_inputs", callback_on_step_end_tensor_inputs)
            sampling["callback_on_step_end"] = callback
            sampling["callback_on_step_end_tensor_inputs"] = sorted({"latents", *inputs})
        backbone, waiting, made = self.backbone, dict(enumerate(requests)), dict[int, Any]()
        texts = {*(one.prompt, one.negative_prompt) for one in requests} - {""}
        for remark in {*filter(None, map(backbone.describe_cut, texts))} - self._remarks:
            self._remarks.add(remark)
            log.warning("%s", remark)
        del requests  # A content's features may be large, so each goes once its batch is done.
        size = sampling_batch(self.batch_size, resolution or self.settings.resolution)
        palette = settings.match_palette * omega * min(1, style_strength)
        for numbers in in_batches(list(waiting), size, lambda n: _kind(waiting[n])):
            batch = [waiting.pop(number) for number in numbers]
            conditioning = self._conditioning(batch, weights, options, settings.guidance > 1)
            results = sample_transfers(
                backbone, settings, batch, conditioning, weights, omega, palette, **sampling
            )
            made |= zip(numbers, results, strict=True)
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

        Args:
            content, style, weights, omega, content_strength, style_strength: As in a call.
            guided: Whether that pipeline will be called with a guidance scale above 1.
        """
        options = TransferOptions(omega, content_strength, style_strength)
        requests = make_requests(self.prepare, self.settings.resolution, content, style)
        weights = normalised(weights, len(requests[0].styles))
        return self._conditioning(requests, weights, options, guided)

    def _conditioning(
        self, batch: list[Request], weights: Sequence[float], options: TransferOptions, guided: bool
    ) -> dict[str, Any]:
        if not self._loaded:
            raise UserError("The adapter has been unloaded. Load it again with from_pipe.")
        self.adapter.attach(self.unet)  # Attention slicing and the like replace its processors.
        networks = self.adapter, self.image_encoder
        return prepare_conditioning(
            *networks, self._execution_device, batch, weights, options, guided
        )


def load_pipeline(
    folder: Path, precision: str, device: torch.device, **models: Any
) -> SCAdapterPipeline:
    """Load an export for a command: in a precision that is given by name, and without a bar."""
    dtype = choose_dtype(precision, device)
    pipe = SCAdapterPipeline.from_pretrained(folder, device, dtype, **models)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def _kind(request: Request) -> object:
    return request.working_size, bool(request.content), bool(request.mask)


def _as_output(images: list[Any], kind: str) -> Any:
    if kind == "pil":
        return images
    if len({image.size for image in images}) > 1:
        raise UserError(f"Pictures of different sizes cannot be stacked as {kind}. Ask for pil.")
    pixels = torch.stack([to_tensor(image) for image in images])
    return pixels if kind == "pt" else np.moveaxis(pixels.numpy(), 1, -1)
