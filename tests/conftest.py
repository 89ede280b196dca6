import os
import shutil
import tempfile

import pytest
from hypothesis import settings

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")


def pytest_configure(config):
    """Set before any library reads them, and inherited by every process that a test starts."""
    os.environ["DIFFUSERS_VERBOSITY"] = "error"
    if config.option.markexpr in ("full_size", "trained"):
        return
    home = tempfile.mkdtemp(prefix="scadapter-tests-")
    config.add_cleanup(lambda: shutil.rmtree(home, ignore_errors=True))
    for name in [name for name in os.environ if name.startswith(("WANDB_", "SLURM_", "HF_"))]:
        del os.environ[name]
    os.environ |= {"HF_HOME": home, "HF_HUB_OFFLINE": "1", "NETRC": f"{home}/no-netrc"}
    # One thread in every process, so that all of them round alike.
    os.environ["OMP_NUM_THREADS"] = "1"
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def _finished(name, factory):
    from tests.support.runs import run

    folder = factory.mktemp("runs") / name
    run(folder, recipe=name)
    return folder


@pytest.fixture(scope="session")
def smoke(tmp_path_factory):
    """A finished run of `smoke`. Tests that write take a copy."""
    return _finished("smoke", tmp_path_factory)


@pytest.fixture(scope="session")
def smoke_xl(tmp_path_factory):
    return _finished("smoke-xl", tmp_path_factory)


@pytest.fixture(scope="session")
def stydiff(tmp_path_factory):
    return _finished("stydiff-smoke", tmp_path_factory)


@pytest.fixture(params=["smoke", "smoke_xl"])
def either_run(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def copied(smoke, tmp_path):
    return shutil.copytree(smoke, tmp_path / "run")


@pytest.fixture
def untrained(copied):
    """A run that is finished up to `extractor`."""
    for stage in ("adapter", "export", "evaluate"):
        shutil.rmtree(copied / stage)
    return copied


@pytest.fixture
def server():
    from tests.support.server import Server

    with Server() as running:
        yield running


@pytest.fixture(scope="session")
def metric_files(tmp_path_factory):
    from tests.support import metric_weights

    return metric_weights.write(tmp_path_factory.mktemp("metrics"))


@pytest.fixture
def random_metrics(metric_files, monkeypatch):
    """The catalogue names random weights for Inception, AlexNet, VGG and ResNet alone."""
    from scadapter.configs.evaluation import DEFAULT_METRICS
    from scadapter.configs.registry import find_metric
    from scadapter.models.loading.weight_files import WeightFile

    for weights in (find_metric(name).weights for name in DEFAULT_METRICS):
        for name in weights.keys() & metric_files.keys():
            monkeypatch.setitem(weights, name, WeightFile(str(metric_files[name])))
