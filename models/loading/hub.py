"""From the name of a frozen model to a folder that holds it, downloading only what is loaded."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

lazy from huggingface_hub import model_info, snapshot_download

from scadapter.configs.errors import UserError
from scadapter.configs.locations import STANDIN, is_single_file, local_path


class FileLayout(NamedTuple):
    """The files that a kind of model needs. Hub repositories hold many more copies than one."""

    description: str
    config: str
    weights: tuple[str, ...]  # Alternatives, the best first.
    others: tuple[str, ...] = ()  # In these, {} stands for the variant and format of the weights.
    single_file: bool = False  # Whether diffusers also reads it from one .safetensors file.

    def files(self, weights: str) -> list[str]:
        """All that goes with one alternative of the `weights`."""
        ending = weights.partition(".")[2].removesuffix(".index.json")
        return [self.config, weights, *(name.format(ending) for name in self.others)]


# diffusers reads a .bin with weights_only=True. SD1.5's Tile ControlNet exists only as one.
_ENDINGS = ("safetensors", "fp16.safetensors", "bf16.safetensors", "bin", "fp16.bin")
_NETWORK = "diffusion_pytorch_model"
_ARCHITECTURES = ("unet/config.json", "vae/config.json", "text_encoder*/config.json")
_CONFIGS = ("scheduler/*", "tokenizer/*", "tokenizer_2/*", *_ARCHITECTURES)
PIPELINE = FileLayout(
    "a diffusers pipeline",
    "model_index.json",
    tuple(
        f"unet/{_NETWORK}.{one}" for one in (_ENDINGS[0], "safetensors.index.json", *_ENDINGS[1:])
    ),
    (
        *(*_CONFIGS, f"unet/{_NETWORK}-0*.{{}}", f"vae/{_NETWORK}.{{}}"),
        *("text_encoder*/model.{}", "text_encoder*/pytorch_model.{}"),
    ),
    single_file=True,
)
PIPELINE_CONFIGS = FileLayout(
    "a diffusers pipeline", PIPELINE.config, ("unet/config.json",), _CONFIGS
)
NETWORK = FileLayout(
    "a diffusers model",
    "config.json",
    tuple(f"{_NETWORK}.{one}" for one in _ENDINGS),
    single_file=True,
)
OPEN_CLIP = FileLayout(
    "an open_clip model",
    "open_clip_config.json",
    (
        "open_clip_model.safetensors",
        "open_clip_pytorch_model.safetensors",
        "open_clip_pytorch_model.bin",
    ),
)
TIMM = FileLayout("a timm model", "config.json", ("model.safetensors",))
LAYOUTS = {
    "backbone": PIPELINE,
    "backbone_configs": PIPELINE_CONFIGS,
    "clip": OPEN_CLIP,
    "encoder": TIMM,
    "vae": NETWORK,
    "canny": NETWORK,
    "tile": NETWORK,
    "grey": NETWORK,
}


def locate(location: str, layout: FileLayout, download: bool = True) -> Path:
    """The model's folder or file. A cached copy is used without asking the hub, so it stays."""
    folder = local_path(location)
    if layout.single_file and is_single_file(location):
        return locate_file(location, download)
    if folder:
        if folder.is_file():
            cure = (
                "convert it to .safetensors: pickles are not loaded"
                if layout.single_file
                else "name its folder"
            )
            raise UserError(
                f"{location} is a file, and not {layout.description}. To use it, {cure}."
            )
        if not folder.is_dir():
            raise UserError(_missing(location))
        if not _is_complete(folder, layout):
            raise UserError(
                f"{location} is not {layout.description}: it needs {layout.config} and "
                f"{layout.weights[0]}."
            )
        return folder
    choices = list(map(layout.files, layout.weights))
    for folder, (config, weights, *_) in _snapshots(location, choices, download):
        # That choice's own, or a download that was cut off would pass for another variant.
        if (folder / config).exists() and (folder / weights).exists():
            return folder
    raise UserError(
        f"{location} is not {layout.description}: it has no {layout.config} or "
        f"no {layout.weights[0]}."
    )


def locate_file(location: str, download: bool = True) -> Path:
    """A `.safetensors` file, or a folder or repository that holds exactly one."""
    path = local_path(location)
    if not path:
        name, at, revision = location.partition("@")
        owner, repository, *inner = name.split("/", 2)
        pattern = inner[0] if inner else "*.safetensors"
        wanted = [[pattern, "*adapter_config.json"]]  # PEFT keeps a LoRA's settings in that.
        folders = _snapshots(f"{owner}/{repository}{at}{revision}", wanted, download)
        path = next((one.joinpath(*inner) for one, _ in folders if any(one.glob(pattern))), None)
    files = [] if not path else [path] if path.is_file() else sorted(path.glob("*.safetensors"))
    if len(files) != 1 or files[0].suffix != ".safetensors":
        raise UserError(
            f"{location} should be one .safetensors file, as a path or as "
            f"org/name/file.safetensors. Found: {', '.join(f.name for f in files) or 'none'}."
        )
    return files[0]


def locate_in(repository: str, file: str, download: bool = True) -> Path:
    for folder, _ in _snapshots(repository, [[file]], download):
        if (folder / file).exists():
            return folder / file
    raise UserError(f"{repository} has no {file}.")


def pinned(location: str, layout: FileLayout) -> str:
    """A hub id with the commit that is in use; any other location as it is."""
    if local_path(location):
        return location
    name = location.partition("@")[0]
    snapshot = [path := locate(location, layout), *path.parents][name.count("/") - 1]
    return f"{name}@{snapshot.name}"


def locate_configs(location: str) -> Path:
    """A folder with at least the model's architecture, which takes no large download."""
    patterns = ["config.json", "open_clip_config.json", *_ARCHITECTURES]
    folder = local_path(location) or _snapshot(location, patterns, offline=True)
    return folder or _snapshot(location, patterns, offline=False) or Path(location)


def locate_card(location: str) -> Path:
    """The cached folder in which a repository's README.md is, if it has one."""
    name, at, revision = location.partition("@")
    repository = "/".join(name.split("/")[:2]) + at + revision
    return _snapshot(repository, [], offline=True) or Path(repository)


def check_on_hub(location: str) -> None:
    """Raise unless the repository could be downloaded now."""
    name, _, revision = location.partition("@")
    try:
        model_info("/".join(name.split("/")[:2]), revision=revision or None, timeout=10)
    except Exception as error:
        raise _unavailable(location, error) from None


def _snapshots(
    location: str, choices: list[list[str]], download: bool
) -> Iterator[tuple[Path, list[str]]]:
    """The folder for each choice of files: first as the cache has it, and then downloaded."""
    for offline in (True, False):
        if not offline and not download:
            raise UserError(f"{location} is not in the cache. Run `scadapter prefetch`.")
        for files in choices:
            if folder := _snapshot(location, files, offline):
                yield folder, files


def _snapshot(location: str, patterns: list[str], offline: bool) -> Path | None:
    name, _, revision = location.partition("@")
    try:
        return Path(
            snapshot_download(
                name,
                revision=revision or None,
                # The card states the licence.
                allow_patterns=patterns if offline else [*patterns, "README.md"],
                local_files_only=offline,
            )
        )
    except Exception as error:  # The hub's errors and its HTTP client's have no common base.
        if offline:
            return None
        raise _unavailable(location, error) from None


def _unavailable(location: str, error: Exception) -> UserError:
    cause = str(error).strip().partition("\n")[0].partition(" (Request ID")[0][:160]
    cause = cause.removeprefix("Got: ").removeprefix("HfHubHTTPError: ")
    return UserError(
        f"Cannot get {location}: it is not a folder here, and the Hugging Face hub gave: {cause}\n"
        "Check the name. A gated model needs `hf auth login`. For a machine without internet, "
        "run `scadapter prefetch` on one that shares its HF_HOME."
    )


def _is_complete(folder: Path, layout: FileLayout) -> bool:
    """A local folder may hold any variant of the weights, whole or in shards."""
    names = (f"{one.partition('.')[0]}.*" if layout.single_file else one for one in layout.weights)
    return (folder / layout.config).exists() and any(any(folder.glob(name)) for name in names)


def _missing(location: str) -> str:
    if location.startswith(STANDIN):
        return f"The stand-in {location} is not built. Run `scadapter prefetch` with its recipe."
    return f"There is no folder {location}. Name a model by its folder or by its hub id."
