"""`make bench-traffic`: the bytes that two ranks exchange, by strategy, and a model of scaling.

It counts all that crosses the loopback interface, so nothing else should be using that.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.data_scale import measure
from scadapter.pipelines.runtime.run_files import read_counts

PARAMETERS = {"sd15": 25_000_000, "sdxl": 307_000_000}
ASSUMED_SECONDS = {"sd15": 1 / 160, "sdxl": 1 / 20}  # For one sample on one GPU.
ASSUMED_BYTES_PER_SECOND = 25e9  # 200 Gb/s for each GPU.
SAMPLES = 64 * 1.3  # In a step of the paper's recipes.
QUIET = "wandb.mode=disabled"


def loopback_bytes() -> int:
    lines = Path("/proc/net/dev").read_text().splitlines()
    return int(next(line for line in lines if line.split()[0] == "lo:").split()[1])


def bytes_per_parameter(run: Path, strategy: str, passes: int) -> float:
    """That one of two ranks sends in a step. The traffic of starting and saving is subtracted."""
    command = [sys.executable, "-m", "scadapter", "run", "smoke", "--out", run, QUIET]
    command += ["adapter.network.hidden_size=8192", "adapter.checkpoint_every=99"]
    shutil.rmtree(run / "adapter", ignore_errors=True)
    measure(*command, "--until", "extractor")
    command += ["--only", "adapter", f"trainer.strategy={strategy}", "trainer.devices=2"]
    command += [f"trainer.batch_size={2 // passes}", "adapter.sample_images=0"]
    totals = []
    for steps in (1, 22):  # The second goes on from the first, for 20 steps more than it took.
        before = loopback_bytes()
        measure(*command, f"adapter.steps={steps}", "adapter.validate_every=99")
        totals.append(loopback_bytes() - before)
    return (totals[1] - totals[0]) / 20 / 2 / read_counts(run, "adapter")["parameters"]


def main(run: Path) -> None:
    print("Measured: the bytes that each of 2 ranks sends for each parameter in a step.")
    print("| strategy | 1 pass | 2 passes |")
    for strategy in ("ddp", "deepspeed"):
        counts = [bytes_per_parameter(run, strategy, passes) for passes in (1, 2)]
        print(f"| {strategy} |", *(f"{count:.2f} |" for count in counts))
    measured = max(counts)
    print("Modelled, with no overlap: the speed-up on 8, 16, 32 and 64 GPUs.")
    for name, parameters in PARAMETERS.items():
        alone = SAMPLES * ASSUMED_SECONDS[name]
        # In a ring, each of n ranks sends (n - 1) / n of the data, which at 2 is a half.
        sent = {n: 2 * measured * parameters * (n - 1) / n for n in (8, 16, 32, 64)}
        gains = [alone / (alone / n + size / ASSUMED_BYTES_PER_SECOND) for n, size in sent.items()]
        print(f"| {name} | {sent[64] / 1e6:,.0f} MB |", *(f"{gain:.1f} |" for gain in gains))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch) / "run")
