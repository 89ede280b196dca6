"""Single files of pretrained weights, on the hub or at a URL, checked against their SHA-256."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

lazy import diffusers
lazy import torch
lazy import transformers
lazy from huggingface_hub import constants
lazy from safetensors import SafetensorError, safe_open
lazy from safetensors.torch import load_file
lazy from torch import nn

from scadapter.configs.errors import UserError
from scadapter.configs.locations import cache_folder, is_url, local_path
from scadapter.configs.sources import DownloadConfig
from scadapter.data.seeds import derive_seed
from scadapter.data.storage import remote
from scadapter.models.loading import hub
lazy from scadapter.models.loading.old_torch_files import load_old_format

_PATIENCE = DownloadConfig(timeout=15, retries=1)


class WeightFile(NamedTuple):
    location: str  # A URL, a path, or org/name/file on the hub.
    sha256: str | None = None

    @property
    def name(self) -> str:
        return self.location.rpartition("/")[2] if is_url(self.location) else self.location

    def locate(self, download: bool = True) -> Path:
        """The file's path, once it is downloaded and has been checked against `sha256`."""
        if is_url(self.location):
            path = self._download(download)
        elif local := local_path(self.location):
            path = local
        elif self.location.count("/") < 2 or "@" in self.location:
            path = hub.locate_file(self.location, download)
        else:
            owner, name, file = self.location.split("/", 2)
            path = hub.locate_in(f"{owner}/{name}", file, download)
        if not path.is_file():
            raise UserError(f"There is no file {path}.")
        if self.sha256 and file_digest(path) != self.sha256:
            raise UserError(f"{path} is not {self.name}: its SHA-256 differs. Delete it.")
        return path

    def _download(self, download: bool) -> Path:
        path = cache_folder() / "weights" / f"{derive_seed(self.location):x}" / self.name
        if not path.exists():
            if not download or constants.HF_HUB_OFFLINE:
                raise UserError(f"{self.name} is not in the cache. Run `scadapter prefetch`.")
            try:
                remote.download(self.location, self.sha256, path, _PATIENCE)
            except UserError as error:
                cause = str(error).partition(" Finished work")[0]
                raise UserError(f"{cause} A copy may be put at {path}.") from None
        return path


def file_digest(path: Path) -> str:
    status = path.stat()
    return _digest(path, status.st_size, status.st_mtime_ns)


@functools.cache
def _digest(path: Path, *_: int) -> str:
    return remote.file_sha256(path)


def read_tensors(path: Path) -> dict[str, Any]:
    """Named tensors, from safetensors or either of torch's formats. No code in the file runs."""
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        found = torch.load(path, "cpu", weights_only=True) if is_zip else load_old_format(path)
    except Exception:  # A damaged pickle can raise an error of any kind.
        found = None
    if not isinstance(found, dict) or not all(map(torch.is_tensor, found.values())):
        raise UserError(f"{path} is damaged, or holds more than named tensors. Replace it.")
    return found


def first_mismatch(given: dict[str, Any], wanted: dict[str, Any]) -> str | None:
    def shape(tensors: dict[str, Any], key: str) -> str:
        return " x ".join(map(str, tensors[key].shape)) if key in tensors else "absent"

    for key in [*wanted, *given]:
        if shape(given, key) != shape(wanted, key):
            return f"its {key} is {shape(given, key)}, and would have to be {shape(wanted, key)}"
    return None


@contextmanager
def loading(location: str) -> Iterator[None]:
    """Load without the libraries' bars, and name the model if its files are damaged."""
    bars = [
        module
        for module in (diffusers.logging, transformers.logging)
        if module.is_progress_bar_enabled()
    ]
    try:
        for module in bars:
            module.disable_progress_bar()
        yield
    except (OSError, SafetensorError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"Cannot load {location}: {cause}") from None
    finally:
        for module in bars:
            module.enable_progress_bar()


def locate_model(role: str, location: str, download: bool = True) -> Path:
    """The folder of `models.<role>`, or its file if that role is a single file."""
    if role in hub.LAYOUTS:
        return hub.locate(location, hub.LAYOUTS[role], download)
    return WeightFile(location).locate(download)


def fill_from[Network: nn.Module](network: Network, path: Path) -> Network:
    """Read only the network's own tensors from a .safetensors file, which may hold many more."""
    with safe_open(path, "pt") as file:
        network.load_state_dict({key: file.get_tensor(key) for key in network.state_dict()})
    return network
