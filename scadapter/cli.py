"""The command line's grammar. What the commands do is imported only once one is chosen."""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from scadapter.configs.errors import explain


def _part(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError("write it as I/N, with I from 0 to N-1")
    return int(match[1]), int(match[2])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "scadapter", description="Train and use SCAdapter, a diffusion style-transfer adapter."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str, recipe: bool = False) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        if recipe:
            names = "demo, sd15, sdxl, smoke, smoke-xl, or a YAML file"
            sub.add_argument("recipe", metavar="RECIPE", help=names)
            sub.add_argument("overrides", nargs="*", metavar="key=value", help="as adapter.steps=9")
        return sub

    run = command("run", "Run a recipe here: skip what is finished, resume what is not.", True)
    submit = command("submit", "Queue a recipe's unfinished stages as SLURM jobs.", True)
    doctor = command("doctor", "Find what would fail later; estimate disk and compute.", True)
    command("prefetch", "Download the models that a recipe needs.", True)
    for sub in (run, submit, doctor):
        sub.add_argument("--out", type=Path, metavar="DIR", help="default: runs/<recipe>")
    for sub in (submit, doctor):
        sub.add_argument("--cluster", metavar="NAME_OR_FILE", help="default: single-node")
    for sub in (run, submit):
        sub.add_argument("--dry-run", action="store_true", help="show what would be done")
        sub.add_argument(
            "--discard-stale", action="store_true", help="redo stages whose settings have changed"
        )
    selection = run.add_mutually_exclusive_group()
    selection.add_argument("--only", metavar="STAGE", help="run this stage alone")
    selection.add_argument("--until", metavar="STAGE", help="stop after this stage")
    run.add_argument("--part", type=_part, metavar="I/N", help="with --only: do one share of it")
    status = command("status", "Show each stage's state, progress, jobs and last error.")
    status.add_argument("folder", type=Path, metavar="DIR")
    _add_stylize(command("stylize", "Transfer styles onto images with an exported adapter."))
    return parser


def _add_stylize(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--adapter", type=Path, required=True, metavar="DIR", help="such as runs/demo/export")
    add("--content", type=Path, required=True, metavar="FILE_OR_DIR")
    add(
        "--style",
        action="append",
        required=True,
        metavar="FILE_OR_DIR[:WEIGHT]",
        help="give it more than once to blend styles",
    )
    add("--out", type=Path, required=True, metavar="FILE_OR_DIR")
    add("--omega", type=float, default=1.0, metavar="W", help="0: own look; 1 (default): the style")
    add("--prompt", default="", metavar="TEXT")
    add("--preset", metavar="NAME", help="sampling settings that the adapter names")
    add("--seed", type=int, default=0, metavar="N")
    add("--precision", choices=("auto", "fp32", "bf16", "fp16"), default="auto")
    add("--backbone", metavar="MODEL", help="in place of the one that the adapter names")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)  # argparse wants all positionals together.
    if rest and (not hasattr(arguments, "overrides") or any(r.startswith("-") for r in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    arguments.overrides = [*getattr(arguments, "overrides", []), *rest]
    try:
        from scadapter.commands import dispatch

        return dispatch(arguments)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        message = explain(error)
        if message is None:
            raise
        print(f"error: {message}", file=sys.stderr)
        return 1
