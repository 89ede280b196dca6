"""The paper's Table 4: the time from two images to a result, with the models loaded."""

import itertools
import time

import torch

from scadapter.pipelines.evaluation.protocols import FolderPairs
from scadapter.pipelines.evaluation.scores import Score, bootstrap, score
from scadapter.pipelines.evaluation.stylers import Styler

PAIRS = 5


def time_styler(styler: Styler, protocol: FolderPairs, device: torch.device) -> Score:
    """One pair at a time and nothing reused, after one that warms the device up."""
    pairs = zip(itertools.cycle(protocol.grid.contents), itertools.cycle(protocol.grid.styles))
    times = []
    for pair in itertools.islice(pairs, PAIRS + 1):
        content, style = map(protocol.picture, pair)
        began = time.perf_counter()
        styler(content, [style], 0)  # It returns Pillow's images, so the device has finished.
        times.append(time.perf_counter() - began)
    seconds = torch.tensor(times[1:])
    hardware = f"a CPU (threads: {torch.get_num_threads()})"
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    return score(
        *bootstrap(lambda rows: seconds[rows].mean().item(), PAIRS),
        PAIRS,
        f"timing: one pair at {protocol.side} px on {hardware}",
        "Seconds from a content and a style to their result, encoders and inversions included.",
    )
