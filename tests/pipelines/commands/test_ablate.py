import csv
import shutil
import statistics

import pytest
from safetensors.torch import load_file

from scadapter.configs.loading import load_recipe
from scadapter.data.storage.files import read_json
from scadapter.pipelines.commands.ablation import plan_ablation
from tests.support.runs import QUIET, cli, error_of, modified_times, run, weight_gap
from tests.support.training import column
from tests.support.work import counting


def ablate(folder, *arguments):
    code, output = cli("ablate", "smoke", "--out", folder, QUIET, *arguments)
    assert code == 0, output
    return output


def test_only_the_variants_of_plus_repeat_a_stage_before_the_extractor(tmp_path):
    everything = plan_ablation(load_recipe("sd15"), tmp_path, None, [], 3)
    made = [stage.name for _, stages in everything.work() for stage in stages]
    assert [made.count(stage) for stage in ("curate", "loras", "triplets", "encode")] == [
        1,
        2,
        2,
        4,
    ]
    others = [trial.variant for trial in everything.trials if "plus" not in trial.variant]
    ablation = plan_ablation(load_recipe("sd15"), tmp_path, None, others, 3)
    made = [stage.name for _, stages in ablation.work() for stage in stages]
    assert [made.count(stage) for stage in ("curate", "loras", "triplets", "encode")] == [1] * 4
    assert (made.count("extractor"), made.count("adapter")) == (4, 3 * 8)
    ten = next(trial.recipe for trial in ablation.trials if trial.variant == "ten-styles")
    assert len(set(ten.trained_styles)) == 10


def test_every_variant_differs_from_the_full_method_and_ends_in_one_table(copied):
    shared = modified_times(copied / "triplets") | modified_times(copied / "adapter")
    variants = "full,no-kvs,no-consistency,no-disentanglement,colour,renderings,instantstyle,adain"
    output = ablate(copied, "--seeds=1", f"--variants={variants}")
    assert shared.items() <= modified_times(copied).items()
    pictures = set()
    for variant in variants.split(","):
        folder = copied if variant == "full" else copied / "ablation" / variant / "seed-0"
        pictures.add(min(folder.glob("evaluate/images/*_warm.png")).read_bytes())
        assert f"| {variant} | 1 |" in output
    assert len(pictures) == 8
    plain = copied / "ablation/ip-adapter/seed-0"
    assert not (plain / "evaluate").exists()  # It was trained only for InstantStyle's sake.
    assert "proj.weight" in load_file(plain / "export/adapter.safetensors")
    assert column(copied, "sample_checksum") == column(plain, "sample_checksum")  # The same budget.
    before = modified_times(copied / "ablation/colour")
    assert ablate(copied, "--seeds=1", f"--variants={variants}").count("finished in") == 0
    assert modified_times(copied / "ablation/colour") == before


def test_seeds_vary_training_alone_and_a_variant_cannot_change_what_it_borrows(copied, tmp_path):
    (tmp_path / "mine.yaml").write_text("same:\nfewer: {extractor: {looks: 3}}\n")
    ablate(copied, "--seeds=2", f"--plan={tmp_path / 'mine.yaml'}")
    second = copied / "ablation/same/seed-1"
    assert weight_gap(copied, second) > 1e-3
    values = [
        read_json(f / "evaluate/metrics.json")["structure"]["value"] for f in (copied, second)
    ]
    with (copied / "ablation/table.csv").open() as file:
        row = next(
            r for r in csv.DictReader(file) if (r["variant"], r["score"]) == ("same", "structure")
        )
    expected = statistics.mean(values), statistics.stdev(values)
    assert (float(row["mean"]), float(row["deviation"])) == pytest.approx(expected)
    pairs = [
        read_json(folder / "extractor/manifest.json")["counts"]["pairs"]
        for folder in (copied, copied / "ablation/fewer/seed-1")
    ]
    assert pairs[1] * 5 == pairs[0] * 3
    shared = modified_times(copied / "triplets")
    run(
        second,
        "adapter.seed=1",
        "triplets.keep.min_style=-9",
        "--discard-stale",
        "--until=triplets",
    )
    assert modified_times(copied / "triplets") == shared
    assert not (second / "triplets").is_symlink()


def test_mistakes_are_named_and_a_dry_run_writes_nothing(tmp_path):
    start = ("ablate", "smoke", "--out", tmp_path / "run")
    assert "Did you mean no-kvs" in error_of(*start, "--variants=nokvs")
    (tmp_path / "mine.yaml").write_text("longer: {adapter: {step: 9}}")
    assert "The variant longer" in error_of(*start, f"--plan={tmp_path / 'mine.yaml'}")
    assert "copy/seed-0: evaluate\n" in cli(*start, "--dry-run")[1]
    assert not (tmp_path / "run").exists()


def test_a_variant_that_is_edited_borrows_what_it_used_to_make(copied, tmp_path):
    plan = tmp_path / "mine.yaml"
    plan.write_text("mine: {extractor: {content: none}}")
    ablate(copied, "--seeds=1", f"--plan={plan}")
    plan.write_text("mine: {evaluate: {baseline: copy}}")
    ablate(copied, "--seeds=1", f"--plan={plan}", "--discard-stale")
    assert (copied / "ablation/mine/seed-0/extractor").resolve() == copied / "extractor"


def test_a_variant_that_does_not_fit_the_recipe_matters_only_if_it_is_chosen(tmp_path):
    given = "ablate", "demo-long", "--out", tmp_path, "--dry-run"
    assert cli(*given, "--variants=no-kvs")[0] == 0
    assert "The variant plus-no-teacher" in cli(*given, "--variants=plus-no-teacher")[1]


def test_a_sweep_shares_its_data_its_table_and_its_group(copied):
    with counting() as counts:
        output = ablate(
            copied,
            "--sweep=adapter.learning_rate=1e-4,1e-3",
            "--sweep=styles.violet.denoise=null,0.5",
        )
    assert counts == {"rendered": 11, "encoded": 11}  # One style, once.
    assert "| adapter.learning_rate=1e-3 styles.violet.denoise=0.5 | 1 |" in output
    assert output.count("| adapter.learning_rate=") == 4
    groups = [read_json(path)["group"] for path in copied.glob("ablation/*/*/run.json")]
    assert groups == [read_json(copied / "run.json")["group"]] * 3
    assert "adapter.lr" in error_of("ablate", "smoke", "--out", copied, "--sweep=adapter.lr=1,2")


def test_a_dry_run_tells_of_deleting_the_base_runs_adapter(copied):
    change = ["adapter.drop_text=0.5", "--variants=full", "--dry-run", "--discard-stale"]
    assert f"would delete {copied}/adapter/\n" in ablate(copied, *change)


def test_a_cache_that_was_deleted_comes_back_for_a_sweep_and_may_go_again(copied):
    for expected in ({"encoded": 75}, {}):
        shutil.rmtree(copied / "encode")
        with counting() as counts:
            assert "| adapter.learning_rate=1e-3 | 1 |" in ablate(
                copied, "--sweep=adapter.learning_rate=1e-3"
            )
        assert counts == expected
