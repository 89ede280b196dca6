import re
import subprocess
import warnings

import pytest

from scadapter.configs.cluster import ClusterConfig, load_cluster
from scadapter.configs.errors import UserError
from scadapter.configs.loading import load_recipe
from scadapter.pipelines.runner.planning import find_stage, stages_of
from scadapter.pipelines.runtime.distributed import DistributedContext
from scadapter.slurm.queue import call
from scadapter.slurm.scripts import preflight_script, stage_scripts
from tests.support.runs import cli, error_of


def scripts(stage, folder, *overrides):
    recipe, cluster = load_recipe("sd15", overrides), load_cluster("multi-node")
    return [one.text for one in stage_scripts(recipe, folder, cluster, find_stage(recipe, stage))]


def test_the_adapter_gets_a_task_for_each_gpu(tmp_path):
    (script,) = scripts("adapter", tmp_path)
    for line in ("--nodes=4", "--ntasks-per-node=8", "--gres=gpu:8", "--mem=400G", "--requeue"):
        assert f"#SBATCH {line}\n" in script
    assert "trainer.nodes=4 trainer.devices=8" in script
    assert "--nodes=2\n" in scripts("adapter", tmp_path, "trainer.nodes=2")[0]


def test_a_split_stage_is_an_array_and_then_one_job(tmp_path):
    array, last = scripts("triplets", tmp_path, "trainer.devices=8")
    assert "--array=0-31\n" in array
    assert "--gres=gpu:1\n" in array
    assert "--part " in array
    assert "--part " not in last
    assert ["--gres" in script for script in scripts("curate", tmp_path)] == [False, True]


def test_the_papers_recipe_gives_valid_shell_without_slurm_or_downloads(tmp_path, monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE")
    code, output = cli("submit", "sd15", "--out", tmp_path / "run", "--dry-run")
    assert (code, output.count("job=$(sbatch")) == (0, 13)
    subprocess.run(["bash", "-n"], input=output, text=True, check=True)
    assert not list(tmp_path.iterdir())


def test_submitting_without_slurm_says_what_to_do(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    settings = ["--out", tmp_path / "run", "adapter.global_batch_size=8"]
    assert "use `scadapter run`" in error_of("submit", "smoke", *settings)


def test_gpus_that_torch_cannot_use_are_an_error_and_not_a_run_on_the_cpu(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 8)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(UserError, match="Update the driver"):
        _ = DistributedContext().device


def test_a_job_inherits_nothing_from_the_allocation_that_submits_it(monkeypatch):
    for name in ("SLURM_MEM_PER_CPU", "RANK", "SLURM_CONF", "WANDB_MODE"):
        monkeypatch.setenv(name, "1")
    names = {line.partition("=")[0] for line in call("env").splitlines()}
    assert names & {"SLURM_MEM_PER_CPU", "RANK", "SLURM_CONF", "WANDB_MODE"} == {
        "SLURM_CONF",
        "WANDB_MODE",
    }


def test_a_batch_script_without_srun_is_one_process(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "8")
    monkeypatch.setenv("SLURM_PROCID", "0")
    assert DistributedContext.from_environment().world_size == 1


def test_stydiff_has_jobs_of_its_own_and_reads_its_images_without_a_gpu(tmp_path):
    recipe, cluster = load_recipe("stydiff"), load_cluster("multi-node")
    gpus = {
        stage.name: {
            "--gres" in one.text for one in stage_scripts(recipe, tmp_path, cluster, stage)
        }
        for stage in stages_of(recipe)
    }
    assert list(gpus) == ["curate", "pairs", "adapter", "export", "evaluate"]
    assert (gpus["curate"], gpus["pairs"], gpus["adapter"]) == ({False}, {False}, {True})


def test_a_hub_source_is_refused_where_the_hub_is_switched_off(tmp_path):
    for command in ("run", "submit"):
        assert "HF_HUB_OFFLINE" in error_of(command, "sd15", "--out", tmp_path, "--dry-run")
    assert cli("submit", "sd15", "--out", tmp_path, "--dry-run", "--cluster=multi-node")[0] == 0


def test_a_chain_may_end_early_and_a_pilots_has_one_process_for_each_stage(tmp_path):
    options = ["--out", tmp_path, "--dry-run", "--cluster=multi-node"]
    output = cli("submit", "sd15-pilot", *options, "--until=triplets")[1]
    names = re.findall(r"job-name=.*\.(.*)", output)
    assert names == ["preflight", "curate-parts", "curate", "loras", "triplets"]
    assert set(re.findall(r"--gres=(.*)", cli("submit", "sd15-pilot", *options)[1])) == {"gpu:1"}


def test_the_preflight_takes_the_adapters_nodes_for_an_hour_and_export_no_gpu(tmp_path):
    recipe = load_recipe("sd15")
    script = preflight_script(recipe, tmp_path, load_cluster("multi-node"), stages_of(recipe)).text
    for line in ("--nodes=4", "--ntasks-per-node=8", "--gres=gpu:8", "--time=01:00:00"):
        assert f"#SBATCH {line}\n" in script
    assert "--gres" not in scripts("export", tmp_path)[0]


@pytest.mark.parametrize(
    "srun",
    [
        "--container-image='a b' --mpi",
        ["--container-image=a b", "--mpi"],
        {"container-image": "a b", "mpi": None},
    ],
)
def test_a_containers_words_and_sbatchs_flags_reach_the_script(srun, tmp_path):
    sbatch = {"gres": None, "exclusive": None, "requeue": False, "contiguous": True, "gpus": 1}
    cluster = ClusterConfig(
        srun=srun, launcher="apptainer exec $x.sif", python="/opt/python", sbatch=sbatch
    )
    recipe = load_recipe("sd15")
    ((*_, script),) = stage_scripts(recipe, tmp_path, cluster, find_stage(recipe, "adapter"))
    assert "    '--container-image=a b' --mpi sh -c " in script
    assert " apptainer exec '$x.sif' /opt/python -P -m scadapter run " in script
    options = set(re.findall(r"#SBATCH --(.*)", script))
    assert {"exclusive", "contiguous", "gpus=1"} <= options
    assert not [option for option in options if option.startswith(("gres", "requeue"))]


def test_a_gpu_without_kernels_is_refused_with_torchs_own_advice(monkeypatch):
    def refuse(_):
        warnings.warn("Please install PyTorch for CUDA 12.6", stacklevel=1)
        raise RuntimeError("CUDA error: no kernel image is available")

    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.set_device", refuse)
    with pytest.raises(UserError, match=r"no kernel image.*\nPlease install PyTorch for CUDA 12.6"):
        _ = DistributedContext().device
