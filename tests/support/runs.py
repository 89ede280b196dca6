"""Ways to run the command line and to read what it leaves."""

import contextlib
import io
import subprocess
import sys
import time
from pathlib import Path

from safetensors.torch import load_file

from scadapter.cli import main
from scadapter.configs.loading import load_recipe
from scadapter.pipelines.runtime.context import Context

TINTS = Path(__file__).with_name("tints.yaml")
QUIET = "wandb.mode=disabled"
STAGES = ["curate", "loras", "triplets", "encode", "extractor", "adapter", "export", "evaluate"]


def cli(*arguments):
    """In this process: (exit code, all that it printed)."""
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        code = main(list(map(str, arguments)))
    return code, output.getvalue()


def run(folder, *arguments, recipe="smoke"):
    code, output = cli("run", recipe, "--out", folder, QUIET, *arguments)
    assert code == 0, output
    return output


def refused(folder, *arguments, recipe="smoke"):
    """The error message of a run that must fail."""
    return error_of("run", recipe, "--out", folder, QUIET, *arguments)


def error_of(*arguments):
    code, output = cli(*arguments)
    assert code == 1, output
    message = output[output.index("error: ") :]
    assert len(message) < 900
    return message


def command(folder, *arguments, recipe="smoke"):
    start = [sys.executable, "-m", "scadapter", "run", recipe, "--out", folder, QUIET]
    return list(map(str, [*start, *arguments]))


def start(folder, *arguments, **options):
    """In a process group of its own."""
    return subprocess.Popen(
        command(folder, *arguments),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        **options,
    )


def wait_for(condition, seconds=240, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(pause)
    return result


def context_of(folder, stage, *overrides):
    return Context(load_recipe(str(folder / "config.yaml"), overrides), folder, stage)


def weight_gap(first, second, name="adapter/weights.safetensors"):
    ours, theirs = load_file(first / name), load_file(second / name)
    assert ours.keys() == theirs.keys()
    return max((ours[key] - theirs[key]).abs().max().item() for key in ours)


def steps_logged(folder):
    path = folder / "adapter" / "metrics.csv"
    return max(0, path.read_text().count("\n") - 1) if path.exists() else 0


def modified_times(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}
