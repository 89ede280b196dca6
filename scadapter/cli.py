"""The command line's grammar. What the commands do is imported only once one is chosen."""

import argparse
import gc
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from scadapter.configs.errors import explain
lazy from scadapter.commands import dispatch

_BETWEEN_FULL_COLLECTIONS = 200  # Collections of the middle generation.


def _part(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError("write it as I/N, with I from 0 to N-1")
    return int(match[1]), int(match[2])


def _step(text: str) -> str:
    if not re.fullmatch(r"[0-9]{1,18}|best", text):
        raise argparse.ArgumentTypeError("write a step's number, or best")
    return text


def _absolute(text: str) -> Path:
    return Path(text).expanduser().absolute()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "scadapter",
        description="Train and use SCAdapter and StyDiff, for diffusion style transfer.",
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str, recipe: bool = False) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        if recipe:
            names = (
                "demo, sd15, sdxl, stydiff or another built-in name; a YAML file; a run's folder"
            )
            sub.add_argument("recipe", metavar="RECIPE", help=names)
            sub.add_argument("overrides", nargs="*", metavar="key=value", help="as adapter.steps=9")
        return sub

    run = command("run", "Run a recipe here: skip what is finished, resume what is not.", True)
    submit = command("submit", "Queue a recipe's unfinished stages as SLURM jobs.", True)
    doctor = command("doctor", "Find what would fail later; estimate what it takes.", True)
    preflight = command("preflight", "Try the nodes of this job, with one training step.", True)
    command("prefetch", "Download the models that a recipe, or an export, needs.", True)
    ablate = command("ablate", "Train and score a recipe's variants and baselines, by seeds.", True)
    for sub in (run, submit, doctor, preflight, ablate):
        sub.add_argument("--out", type=Path, metavar="DIR", help="default: runs/<recipe>")
    for sub in (submit, doctor):
        sub.add_argument("--cluster", metavar="NAME_OR_FILE", help="default: single-node")
    for sub in (run, submit, ablate):
        sub.add_argument("--dry-run", action="store_true", help="show what would be done")
        sub.add_argument(
            "--discard-stale", action="store_true", help="redo stages whose settings have changed"
        )
    for sub in (run, submit):
        purpose = "as a new run, take from RUN all work that still fits"
        sub.add_argument("--from", dest="origin", type=_absolute, metavar="RUN", help=purpose)
        selection = sub.add_mutually_exclusive_group()
        selection.add_argument("--only", metavar="STAGE", help="run this stage alone")
        selection.add_argument("--until", metavar="STAGE", help="stop after this stage")
    preflight.add_argument("--stages", type=_names, metavar="A,B", help="default: all")
    for sub in (run, ablate, preflight):
        purpose = "after a signal, write this for the job's script to requeue"
        sub.add_argument("--stop-file", type=Path, metavar="FILE", help=purpose)
    run.add_argument("--part", type=_part, metavar="I/N", help="with --only: do one share of it")
    _add_ablate(ablate)
    _add_evaluate(command("evaluate", "Score any method's folder of stylized images."))
    status = command("status", "Show each stage's state, progress, jobs and last error.")
    status.add_argument("folder", type=Path, metavar="DIR")
    export = command("export", "Export one of a run's checkpoints, also during training.")
    export.add_argument("folder", type=Path, metavar="RUN")
    export.add_argument("--step", type=_step, metavar="N|best", help="default: the latest")
    export.add_argument("--out", type=Path, required=True, metavar="DIR")
    _add_stylize(command("stylize", "Transfer styles onto images with an exported adapter."))
    _add_ui(command("ui", "Serve a page for trying an adapter, to you alone."))
    return parser


def _names(text: str) -> list[str]:
    return list(dict.fromkeys(name.strip().lower() for name in text.split(",") if name.strip()))


def _add_ablate(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--variants", type=_names, default=[], metavar="A,B", help="default: all")
    add("--sweep", action="append", default=[], metavar="KEY=A,B,C", help="a run for each value")
    add("--seeds", type=int, metavar="N", help="default: 3, or 1 in a sweep")
    add("--plan", metavar="FILE", help="variants of your own")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--cluster", metavar="NAME_OR_FILE", help="queue the runs as SLURM jobs")
    add("--table-only", action="store_true", help="tabulate the runs that are finished")


def _add_evaluate(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    for name in ("content", "style"):
        add(f"--{name}", type=Path, required=True, metavar="DIR")
    add(
        "--stylized", type=Path, required=True, metavar="DIR", help="<content>_stylized_<style>.png"
    )
    add("--out", type=Path, required=True, metavar="FILE.json")
    names = "artfid, fid, lpips, aesthetic, cs, ss, ssim, gm, gm_drop, pd, leak"
    add("--metrics", type=_names, metavar="A,B", help=f"default: {names}")
    add("--adapter", metavar="DIR", help="the export whose extractors give cs and ss")
    add("--size", type=int, default=512, metavar="PX", help="default: 512, as in the papers")


def _add_adapter(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--adapter", required=True, metavar="DIR", help="such as runs/demo/export, or a hub id")
    add("--backbone", metavar="MODEL", help="in place of the one that the adapter names")
    add("--precision", choices=("auto", "fp32", "bf16", "fp16"), default="auto")


def _add_stylize(parser: argparse.ArgumentParser) -> None:
    _add_adapter(parser)
    add = parser.add_argument
    add("--content", type=Path, metavar="FILE_OR_DIR", help="without it, the prompt alone")
    add(
        "--style",
        action="append",
        required=True,
        metavar="FILE_OR_DIR[:WEIGHT]",
        help="give it more than once to blend styles",
    )
    add("--out", type=Path, required=True, metavar="FILE_OR_DIR")
    add(
        "--omega", type=float, default=1.0, metavar="W", help="0: no change; 1 (default): the style"
    )
    for name in ("content", "style"):
        add(f"--{name}-strength", type=float, default=1.0, metavar="W")
    add("--mask", type=Path, metavar="FILE_OR_DIR", help="white is restyled, black is kept")
    add("--prompt", default="", metavar="TEXT")
    add("--negative-prompt", default="", metavar="TEXT")
    add("--seed", type=int, default=0, metavar="N")
    add("--preset", metavar="NAME", help="default, photo, or another that the adapter names")
    add("--compile", action="store_true", help="minutes at the start, for a faster large folder")
    add = parser.add_argument_group("in place of the preset's or the adapter's").add_argument
    add("--steps", type=int, dest="num_inference_steps", metavar="N")
    add("--guidance", type=float, dest="guidance_scale", metavar="W")
    add("--control", choices=("canny", "tile", "grey", "none"))
    add("--control-scale", type=float, metavar="W")
    add("--resolution", type=int, metavar="PX", help="work at about the area of this square")


def _add_ui(parser: argparse.ArgumentParser) -> None:
    _add_adapter(parser)
    parser.add_argument("--port", type=int, default=7860, metavar="N", help="on 127.0.0.1")
    parser.add_argument("--examples", type=Path, metavar="DIR", help="content, style, content, ...")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)  # argparse wants all positionals together.
    if rest and (not hasattr(arguments, "overrides") or any(r.startswith("-") for r in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    arguments.overrides = [*getattr(arguments, "overrides", []), *rest]
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(argv)
    if argv is None:  # The process is ours. Full collections take a fifth of the imports' time.
        gc.set_threshold(*gc.get_threshold()[:2], _BETWEEN_FULL_COLLECTIONS)
    try:
        return dispatch(arguments)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        message = explain(error)
        if message is None:
            raise
        print(f"error: {message}", file=sys.stderr)
        return 1
