import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cluster import obstacle

COUNT = """
import sys
from pathlib import Path
from benchmarks.traffic import bytes_per_parameter
print(bytes_per_parameter(Path(sys.argv[1]), "deepspeed", 2))
"""


@pytest.mark.slurm
@pytest.mark.skipif(bool(obstacle()), reason="It needs a network namespace, as SLURM's tests do.")
def test_deepspeed_sends_what_an_all_reduce_does_once_in_a_step_of_two_passes(tmp_path):
    alone = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    command = [*alone, sys.executable, "-c", COUNT, tmp_path / "run"]
    output = subprocess.check_output(command, text=True, cwd=Path(__file__).parents[3])
    assert float(output.split()[-1]) == pytest.approx(4, rel=0.02)
