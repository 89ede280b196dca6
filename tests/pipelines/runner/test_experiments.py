"""Any sequence of changes, kills and lost files ends as a fresh run would, and loses nothing."""

import contextlib
import itertools
import os
import shutil
import tempfile
from pathlib import Path
from unittest.mock import patch

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from scadapter.data.storage.shards import HELD_OUT, TRAIN
from tests.support.runs import run, weight_gap
from tests.support.work import add_photos, names_in

SMALL = [
    *("styles.paint=null", "styles.anime=null", "curate.picks.photos=9", "encode.views=1"),
    *("adapter.steps=4", "adapter.checkpoint_every=2", "adapter.sample_images=0", "loras.steps=1"),
    *("--until=adapter", "--discard-stale"),
]
CHANGES = [
    *("adapter.learning_rate=1e-3", "adapter.steps=6", "styles.cold.filter=cold"),
    *("styles.warm.filter=dark", "styles.violet=null", "triplets.denoise=0.5"),
    "triplets.keep.min_structure=-0.9",
    "styles.taught.renderer=teacher styles.taught.options.steps=2",
]
STRANGERS = (
    "curate/notes.txt",
    "loras/warm/mine.jpg",
    "encode/train.tar",
    "adapter/checkpoints/a.pt",
)


class Killed(BaseException):
    """No handler of the product's takes it."""


@contextlib.contextmanager
def killed_after(count):
    """End the run at that many changes to the disk, after which it can make no more."""
    changes = itertools.count()

    def guarded(original):
        def call(*arguments, **options):
            if next(changes) >= count:
                raise Killed
            return original(*arguments, **options)

        return call

    with contextlib.suppress(Killed), contextlib.ExitStack() as stack:
        for name in ("replace", "rename", "unlink", "link"):
            stack.enter_context(patch.object(os, name, guarded(getattr(os, name))))
        yield


class Experiments(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root, self.numbers = Path(tempfile.mkdtemp()), itertools.count()
        self.source, self.out = add_photos(self.root / "photos", range(9)), self.root / "run"
        self.photos, self.changes, self.strangers, self.held_out = 9, [], [], None

    @property
    def arguments(self):
        return [*SMALL, f"curate.source={self.source}", *self.changes]

    @initialize()
    def first_run(self):
        run(self.out, *self.arguments)
        self.held_out = names_in(self.out, HELD_OUT)
        self.strangers = [self.out / name for name in STRANGERS]
        for path in self.strangers:
            path.write_text("mine")

    @rule(change=st.sampled_from(CHANGES))
    def change_a_setting(self, change):
        self.changes += change.split()

    @rule(count=st.integers(1, 3))
    def add_some_photos(self, count):
        add_photos(self.source, range(self.photos, self.photos + count))
        self.photos += count

    @rule()
    def move_the_source(self):
        self.source = self.source.rename(self.root / f"moved-{next(self.numbers)}")

    @rule(count=st.integers(1, 200))
    def run_until_killed(self, count):
        with killed_after(count):
            run(self.out, *self.arguments)

    @rule(count=st.integers(1, 300))
    def branch(self, count):
        origin, self.out = self.out, self.root / f"branch-{next(self.numbers)}"
        with killed_after(count):
            run(self.out, *self.arguments, "--from", origin)
        run(self.out, *self.arguments, "--from", origin)

    @rule(
        stage=st.sampled_from(["curate", "loras", "triplets", "encode", "extractor"]),
        number=st.integers(0, 99),
    )
    def lose_a_file(self, stage, number):
        files = sorted(
            path
            for path in (self.out / stage).rglob("*")
            if path.suffix in (".tar", ".safetensors")
        )
        if files := [path for path in files if path not in self.strangers]:
            files[number % len(files)].unlink()

    def teardown(self):
        if not self.held_out:
            return
        for _ in range(2):  # New photos that would cost the adapter wait for a run of their own.
            run(self.out, *self.arguments)
        assert all(path.read_text() == "mine" for path in self.strangers)
        run(self.out, *self.arguments, "--until=curate")  # It may have been freed.
        assert names_in(self.out, HELD_OUT) == self.held_out
        every = {f"{number}.jpg" for number in range(self.photos)}
        assert names_in(self.out, TRAIN) | self.held_out == every
        assert {one.name for one in self.source.iterdir()} == every
        fresh = self.root / "fresh"  # It is given the split: the shards, and what is held out.
        shutil.copytree(self.out / "curate", fresh / "curate")
        shutil.copy(self.out / "run.json", fresh)
        for name in ("picks.json", "manifest.json"):
            (fresh / "curate" / name).unlink()
        run(fresh, *self.arguments)
        assert weight_gap(self.out, fresh) == 0
        shutil.rmtree(self.root)


def test_any_sequence_loses_nothing_and_ends_as_a_fresh_run():
    examples = int(os.environ.get("SCADAPTER_SEQUENCES", 4))
    options = settings(max_examples=examples, stateful_step_count=9, phases=[Phase.generate])
    run_state_machine_as_test(Experiments, settings=options)
