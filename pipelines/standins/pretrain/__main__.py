"""Make trained stand-ins again. If it is stopped, the same command goes on where it was."""

import argparse
import random
from pathlib import Path

import torch

from scadapter.pipelines.standins.pretrain import demo, painter, studies, teacher

_WRITERS = {
    "backbone": demo.write_backbone,
    "vdvae": demo.write_vdvae,
    "studies": lambda out, _: studies.write_studies(out),
    "teacher": teacher.write_teacher,
    "painter-vae": painter.write_vae,
    "painter": painter.write_painter,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=_WRITERS)
    parser.add_argument("--out", type=Path, default=Path("runs/standins"))
    arguments = parser.parse_args()
    for model in arguments.models:
        random.seed(0)
        torch.manual_seed(0)
        _WRITERS[model](arguments.out, arguments.out / "checkpoints")


if __name__ == "__main__":
    main()
