import pytest

from scadapter.configs.cluster import load_cluster
from scadapter.configs.errors import UserError


def load_text(folder, text):
    (folder / "mine.yaml").write_text(text)
    return load_cluster(str(folder / "mine.yaml"))


def test_a_stage_changes_only_what_it_names():
    cluster = load_cluster("multi-node")
    curate, adapter = cluster.resources("curate"), cluster.resources("adapter")
    assert (curate.partition, curate.gpus, curate.account) == ("cpu", 0, "my-project")
    assert curate.env == {"HF_HUB_OFFLINE": "0", "WANDB_MODE": "offline"}
    assert (adapter.partition, adapter.nodes, adapter.time) == ("gpu", 4, "04:00:00")


def test_a_stages_setup_lines_follow_the_common_ones(tmp_path):
    cluster = load_text(tmp_path, "setup: [one]\nstages: {loras: {setup: [two]}}")
    assert cluster.resources("loras").setup == ("one", "two")


def test_an_unquoted_time_is_not_read_as_a_number(tmp_path):
    assert load_text(tmp_path, "time: 12:00:00").time == "12:00:00"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("env: {WANDB_API_KEY: hunter2}", "secret"),
        ("setup: [export HF_TOKEN=hunter2]", "secret"),
        ("env: {'A;B': x}", "not the name of an environment variable"),
        ("time: 2 days", "12:00:00"),
        ('partition: "a\\nb"', "partition"),
        ("stages: {adapter: {node: 2}}", "Did you mean stages.adapter.nodes"),
    ],
)
def test_a_bad_cluster_file_names_its_fault(text, message, tmp_path):
    with pytest.raises(UserError, match=message) as caught:
        load_text(tmp_path, text)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(("short", "enough"), [("9", "10"), ("9:59", "10:00"), ("0:09:59", "0-1")])
def test_a_time_limit_must_leave_room_before_the_warning(short, enough, tmp_path):
    assert load_text(tmp_path, f"time: {enough}").resources("adapter").time == enough
    with pytest.raises(UserError, match="lower warning_seconds"):
        load_text(tmp_path, f"time: {short}").resources("adapter")


def test_a_secret_may_be_read_from_a_file(tmp_path):
    text = "setup: [export HF_TOKEN=$(cat ~/.token)]\nenv: {TOKENIZERS_PARALLELISM: false}"
    assert load_text(tmp_path, text).env == {"TOKENIZERS_PARALLELISM": "false"}
