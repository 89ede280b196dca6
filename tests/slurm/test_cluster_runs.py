"""`scadapter submit` on real SLURM."""

import os
import shutil
import subprocess
import sys
import time

import pytest
import yaml

from scadapter.data.storage.files import read_json
from scadapter.pipelines.runtime.run_files import list_checkpoints
from tests.support import cluster as slurm
from tests.support import wandb_files
from tests.support.pictures import fill_folder
from tests.support.runs import QUIET, STAGES, run, steps_logged, wait_for, weight_gap

pytestmark = pytest.mark.slurm
SCADAPTER = (sys.executable, "-m", "scadapter")
AWKWARD = """it's a "run" $(touch pwned) `touch pwned` #1 100%j"""


@pytest.fixture(scope="module")
def running():
    if reason := slurm.obstacle():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    with slurm.started() as started:
        yield started


@pytest.fixture
def cluster(running):
    yield running
    print(*(log.read_text() for log in running.root.glob("*.log")))  # Shown on failure.
    running.call("scancel", "--user=root")
    running.drain()


def cluster_file(folder, **settings):
    settings = {"gpus": 0, "cpus": 1, "time": "00:20:00"} | settings
    settings["env"] = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"} | settings.get(
        "env", {}
    )
    (folder / "cluster.yaml").write_text(yaml.safe_dump(settings))
    return f"--cluster={folder / 'cluster.yaml'}"


def without_slurm_clients():
    """A sandbox in which they cannot be run, as in a container."""
    hidden = [
        *("--ro-bind", "/dev/null", shutil.which(name)) for name in ("scontrol", "squeue", "sbatch")
    ]
    sandbox = ["bwrap", "--dev-bind", "/", "/", *hidden]
    assert subprocess.run(
        [*sandbox, "scontrol", "--version"], capture_output=True, check=False
    ).returncode
    return sandbox


def logs(folder):
    return "".join(path.read_text() for path in sorted((folder / "slurm/logs").iterdir()))


def wait_for_requeue(cluster, job):
    wait_for(lambda: cluster.call("squeue", "-h", "-j", job, "-o", "%T") == "PENDING\n", 60, 0.3)


def release(cluster, job):
    """SLURM holds a requeued job back for a while, which a test need not sit through."""
    time.sleep(1.5)  # A job that restarts in the second of its requeue has a revoked credential.
    cluster.call("scontrol", "update", f"JobId={job}", "StartTime=now")


def test_a_submitted_run_survives_signals_and_equals_an_uninterrupted_one(
    cluster, untrained, tmp_path
):
    out, steps = tmp_path / AWKWARD, ["adapter.steps=60", "adapter.validate_every=20"]
    stages = {"triplets": {"array": 2}, "adapter": {"nodes": 2}}
    file = cluster_file(tmp_path, stages=stages, launcher=without_slurm_clients())
    submit = [*SCADAPTER, "submit", "smoke", file, "--out", out, *steps]
    cluster.call(*submit)
    queued = cluster.jobs()
    assert queued.keys() == {"preflight", "triplets-parts", *STAGES}
    assert "already queued" in cluster.call(*submit)
    assert [job for job, _ in cluster.jobs().values()] == [job for job, _ in queued.values()]
    assert "queued with other settings" in cluster.attempt(*submit, "evaluate.contents=3").stdout

    task = f"{queued['triplets-parts'][0]}_1"
    wait_for((out / ".locks/part-1").exists)
    cluster.call("scancel", "--signal=USR1", task)
    wait_for_requeue(cluster, task)
    release(cluster, task)

    job = queued["adapter"][0]
    # The time limit's warning; then preemption, where SLURM sends SIGTERM and requeues by itself.
    for interruption in (["scancel", "--signal=USR1", job], ["scontrol", "requeue", job]):
        goal = steps_logged(out) + 3
        wait_for(lambda goal=goal: steps_logged(out) >= goal or not cluster.jobs(), 400, 0.1)
        cluster.call(*interruption)
        wait_for_requeue(cluster, job)
        assert goal <= max(list_checkpoints(out / "adapter")) == steps_logged(out) < 60, logs(out)
        assert f"{job} pending" in cluster.call(*SCADAPTER, "status", out)
        release(cluster, job)
    cluster.drain()

    assert cluster.call(*SCADAPTER, "status", out).count("finished") == len(STAGES), logs(out)
    assert "preflight  passed" in cluster.call(*SCADAPTER, "status", out)
    assert (
        "2 processes x 1 passes x 2 samples on deepspeed"
        in (out / "preflight/passed.txt").read_text()
    )
    assert logs(out).count("on deepspeed; a batch is 2 processes") == 3
    assert len(list((out / "triplets/progress").glob("*-of-2.json"))) == 2
    assert "Every stage is finished" in cluster.call(*submit)
    run(untrained, *steps)
    assert weight_gap(out, untrained, "export/adapter.safetensors") < 1e-5
    assert not [*tmp_path.rglob("pwned"), *cluster.root.rglob("pwned")]

    (attempt,) = wandb_files.attempts(out)["adapter"]
    assert len(list(out.glob(f"wandb/superseded/*-{wandb_files.header(attempt).run_id}-*"))) == 2
    rows = wandb_files.history(attempt)
    assert [r["trainer/global_step"] for r in rows if "loss_vanilla" in r] == list(range(1, 61))
    images = [row["samples/path"] for row in rows if "samples/path" in row]
    assert images
    assert all(list(out.glob(f"wandb/offline-run-*/files/{image}")) for image in images)


def test_a_failed_stage_leaves_nothing_pending_and_users_text_reaches_the_job(cluster, tmp_path):
    out, source = tmp_path / "run", fill_folder(tmp_path / AWKWARD, 3)
    probe = [f"cd {out}", "printenv NOTE > note", 'scontrol show job "$SLURM_JOB_ID" > job']
    stages = {"curate": {"setup": probe}}
    file = cluster_file(tmp_path, env={"NOTE": AWKWARD}, sbatch={"comment": AWKWARD}, stages=stages)
    cluster.call(
        *SCADAPTER, "submit", "smoke", file, "--out", out, QUIET, f"curate.source={source}"
    )
    cluster.drain()
    status = cluster.call(*SCADAPTER, "status", out)
    assert "curate     failed" in status
    assert f"Last error in curate: {source} gave 3 usable images" in status
    assert (out / "note").read_text() == AWKWARD + "\n"
    assert f"Comment={AWKWARD} " in (out / "job").read_text().replace("\n", " ")
    assert not [*tmp_path.rglob("pwned"), *cluster.root.rglob("pwned")]


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        ({"setup": ["true", "module load cuda"]}, "in its setup, at: module load cuda"),
        ({"python": "/no/such/python"}, "/no/such/python: No such file"),
        ({"env": {"GLOO_SOCKET_IFNAME": "ib9"}}, "collective, on "),
    ],
)
def test_a_broken_node_stops_the_chain_at_the_preflight(broken, cause, cluster, tmp_path):
    out, file = tmp_path / "run", cluster_file(tmp_path, stages={"adapter": broken | {"nodes": 2}})
    cluster.call(*SCADAPTER, "submit", "smoke", file, "--out", out, QUIET)
    cluster.drain()
    status = cluster.call(*SCADAPTER, "status", out)
    assert "preflight  failed" in status
    assert cause in status.partition("Last error in preflight: ")[2]
    assert status.count("not started") == len(STAGES)
    assert len(list((out / "slurm/logs").iterdir())) == 1


def test_one_stage_is_submitted_only_after_those_before_it(cluster, untrained, tmp_path):
    submit = [*SCADAPTER, "submit", "smoke", cluster_file(tmp_path), "--out", untrained, QUIET]
    assert "export needs adapter" in cluster.attempt(*submit, "--only=export").stdout
    cluster.call(*submit, "--until=adapter")
    cluster.call(*submit, "--only=export")
    jobs = cluster.jobs()
    assert jobs.keys() == {"preflight", "adapter", "export"}
    assert jobs["adapter"][0] in cluster.call("squeue", "-h", "-j", jobs["export"][0], "-o", "%E")


def test_a_cancelled_job_saves_and_stays_cancelled(cluster, untrained, tmp_path):
    submit = [
        "submit",
        "smoke",
        cluster_file(tmp_path),
        "--out",
        untrained,
        QUIET,
        "adapter.steps=9999",
    ]
    cluster.call(*SCADAPTER, *submit)
    assert cluster.jobs().keys() == {"preflight", "adapter", "export", "evaluate"}
    wait_for(lambda: steps_logged(untrained))
    cluster.call("scancel", cluster.jobs()["adapter"][0])
    cluster.drain()
    assert max(list_checkpoints(untrained / "adapter")) == steps_logged(untrained)
    assert "adapter    stopped" in cluster.call(*SCADAPTER, "status", untrained)


def test_a_dry_run_does_nothing_and_can_be_submitted_by_hand(cluster, copied, tmp_path):
    out = shutil.move(copied, tmp_path / AWKWARD)
    (out / "evaluate/manifest.json").unlink()
    (out / "export/manifest.json").unlink()
    submit = ["submit", "smoke", cluster_file(tmp_path), "--out", out, QUIET, "--dry-run"]
    script = cluster.call(*SCADAPTER, *submit)
    assert (cluster.jobs(), (out / "slurm").exists()) == ({}, False)
    cluster.call("bash", input=script)
    cluster.drain()
    assert read_json(out / "evaluate/manifest.json")["stage"] == "evaluate", logs(out)


def test_doctor_asks_slurm_about_every_job(cluster, tmp_path):
    file = cluster_file(tmp_path, stages={"export": {"partition": "nowhere"}})
    result = cluster.attempt(*SCADAPTER, "doctor", "smoke", file, "--out", tmp_path / "run")
    assert result.returncode == 1
    assert "SLURM refuses the job export" in result.stdout


def test_an_ablation_waits_for_the_stages_that_it_borrows_and_ends_in_its_table(
    cluster, copied, tmp_path
):
    """The steps are raised, so what it borrows is out of date until the owner's jobs have run."""
    choices = ["--seeds=1", "--variants=full,copy", cluster_file(tmp_path), "adapter.steps=14"]
    cluster.call(*SCADAPTER, "ablate", "smoke", "--out", copied, QUIET, *choices)
    cluster.drain()
    assert steps_logged(copied / "ablation/copy/seed-0") == 14
    table = (copied / "ablation/table.csv").read_text()
    assert "full,structure" in table, logs(copied)
    assert "copy,structure" in table
