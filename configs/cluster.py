"""A cluster file: what each stage's job asks SLURM for."""

import re
import shlex
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter

from scadapter.configs.dependence import STAGES
from scadapter.configs.documents import find_document, read_document, validate
from scadapter.configs.errors import UserError
from scadapter.configs.fields import BaseConfig, Count, Whole

StageName = Literal[*STAGES, "picks", "preflight"]  # type: ignore[valid-type]
_SECRET = re.compile(
    r"(^|_)(TOKEN|SECRET|PASSWORD|API_KEY|ACCESS_KEY)(_(?!FILE$|PATH$)|$)", re.IGNORECASE
)
# A password in a URL, a token of the hub's, and a key of W&B's.
_WRITTEN_OUT = re.compile(
    r"://[^/\s@$]+:[^/\s@$]+@|https?://[^/\s@$]+@|\bhf_\w{20}|wandb login +(--\S+ +)*\w{20}"
)
_ADVICE = (
    "would put a secret into the job scripts. Export it in the shell that submits, "
    "from which jobs inherit it"
)


def _variable(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise ValueError("is not the name of an environment variable")
    if _SECRET.search(name):
        raise ValueError(_ADVICE)
    return name


def _without_secret(text: str) -> str:
    """Refuse a secret that is written out. One that is read, as in `X_TOKEN=$(cat f)`, is fine."""
    names = re.findall(r"([\w-]+)=[\"']?\w", text) + re.findall(r"--([\w-]+) +[\"']?\w", text)
    if _WRITTEN_OUT.search(text) or any(_SECRET.search(name.replace("-", "_")) for name in names):
        raise ValueError(_ADVICE)
    return text


def _time_limit(text: str) -> str:
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", text):
        raise ValueError("should be written as 12:00:00 or 2-00:00:00")
    return text


def _seconds(limit: str) -> int:
    """SLURM reads M, M:S and H:M:S; and after a number of days, H, H:M and H:M:S."""
    days, _, rest = limit.rpartition("-")
    parts = [int(part) for part in rest.split(":")]
    hours, minutes, seconds = ([0] * (not days and len(parts) < 3) + parts + [0, 0])[:3]
    return ((int(days or 0) * 24 + hours) * 60 + minutes) * 60 + seconds


Line = Annotated[str, Field(pattern=r"^[^\r\n]+$"), AfterValidator(_without_secret)]


def _words(given: Any) -> Any:
    """A list is taken as it is, text as a shell splits it, and a mapping as long options."""
    if isinstance(given, dict):
        options = {name: value for name, value in given.items() if value not in (False, "false")}
        return [f"--{k}" if v in (None, True, "true") else f"--{k}={v}" for k, v in options.items()]
    return shlex.split(given) if isinstance(given, str) else given or ()


Words = Annotated[tuple[Line, ...], BeforeValidator(_words)]


def _option(given: Any) -> str | bool | None:
    """Done by hand, since a union would show the value, which may be a secret."""
    if isinstance(given, bool) or given is None or given in ("true", "false"):
        return given if given is None else given in (True, "true")
    return TypeAdapter(Line).validate_python(str(given))


Option = Annotated[str | bool | None, BeforeValidator(_option)]


class ResourcesConfig(BaseConfig):
    partition: Line | None = None
    account: Line | None = None
    qos: Line | None = None
    constraint: Line | None = None
    time: Annotated[str, AfterValidator(_time_limit)] = "12:00:00"
    nodes: Count = 1  # Used by `adapter` alone.
    array: Count = 1  # Jobs that share a stage which splits by shard or style.
    gpus: Whole = 1  # On each node.
    gpu_type: Line | None = None
    cpus: Count = 8  # For each process.
    memory: Annotated[str, Field(pattern=r"^\d+[KMGT]?B?$")] | None = None  # On each node.
    warning_seconds: Annotated[Count, Field(le=65535)] = 300  # Before the time limit: save.
    setup: tuple[
        Annotated[str, AfterValidator(_without_secret)], ...
    ] = ()  # Shell lines, run as is.
    env: dict[
        Annotated[str, AfterValidator(_variable)], Annotated[str, AfterValidator(_without_secret)]
    ] = {}
    # `true` gives an option without a value, and `false` takes one of ours away.
    sbatch: dict[Annotated[str, Field(pattern=r"^[a-z][a-z-]*$")], Option] = {}
    srun: Words = ()  # Further options.
    launcher: Words = ()  # Before the interpreter.
    python: Line | None = (
        None  # The interpreter as the nodes see it. Default: the one that submits.
    )


class ClusterConfig(ResourcesConfig):
    """Values for every job, and under `stages` what differs for each stage."""

    stages: dict[StageName, ResourcesConfig] = {}

    def resources(self, stage: str) -> ResourcesConfig:
        values = self.model_dump(exclude={"stages"})
        return self._changed(values | ({"gpus": 0} if stage == "export" else {}), stage)

    def preflight(self, stage: str) -> ResourcesConfig:
        """The resources of `stage`, for an hour at most, which a scheduler finds sooner."""
        values = self.resources(stage).model_dump()
        if not 0 < _seconds(values["time"]) <= 3600:
            values |= {"time": "01:00:00", "warning_seconds": min(values["warning_seconds"], 300)}
        return self._changed(values, "preflight")

    def _changed(self, values: dict[str, Any], stage: str) -> ResourcesConfig:
        own = next(
            (value for name, value in self.stages.items() if name == stage), ResourcesConfig()
        )
        for key in own.model_fields_set:
            value = getattr(own, key)
            if key == "setup":
                value = values["setup"] + value
            values[key] = values[key] | value if isinstance(value, dict) else value
        resources = ResourcesConfig(**values)
        if 0 < _seconds(resources.time) < 2 * resources.warning_seconds:
            raise UserError(
                f"With a time of {resources.time}, {stage} would be told to requeue before it got "
                f"anywhere. Raise time, or lower warning_seconds ({resources.warning_seconds})."
            )
        return resources


def load_cluster(name: str) -> ClusterConfig:
    return validate(ClusterConfig, read_document(find_document("cluster", name)))
