"""What the adapter is taught, counted over the samples that training really takes."""

import dataclasses
import re
from collections import Counter

import pytest
import torch
from torch.testing import assert_close

from scadapter.configs.loading import load_recipe
from scadapter.data.datasets.dropout import Dropout
from scadapter.data.storage.shards import RENDERINGS
from scadapter.models.scadapter.adapter import Condition
from scadapter.pipelines.runtime.stage_outputs import read_media
from scadapter.pipelines.stages.adapter import build_module
from tests.support.pictures import fill_folder
from tests.support.runs import context_of, run

STEPS = 1000


def stream(folder, *overrides, steps=STEPS):
    """The module, and each step's batches, with their prompts as text."""
    module = build_module(context_of(folder, "adapter", f"adapter.steps={steps}", *overrides))
    module.batches = dataclasses.replace(module.batches, tokenize=list)
    return module, [module.load(step, range(4)) for step in range(steps)]


@pytest.fixture(scope="module")
def trained(smoke):
    return stream(smoke, "adapter.consistency_probability=1")


@pytest.mark.parametrize("name", ["sd15", "sdxl", "finetune"])
def test_the_full_size_recipes_drop_as_smoke_does(name, smoke):
    start = [f"adapter.init={smoke}/export", "styles=demo", "curate.source=photos"]
    recipe = load_recipe(name, start * (name == "finetune"))
    assert Dropout.in_training(recipe.adapter) == Dropout.in_training(load_recipe("smoke").adapter)
    assert (recipe.triplets.keep.min_style, recipe.triplets.keep.min_structure) == (None, None)


@pytest.mark.parametrize("term", ["vanilla", "consistency"])
def test_how_often_each_conditioning_state_occurs(trained, term):
    states = Counter()
    for batch in (getattr(step, term) for step in trained[1]):
        drops = batch.draws["drop_content"].tolist(), batch.draws["drop_style"].tolist()
        texts = ("words" if prompt else prompt for prompt in batch.prompts)
        states.update(zip(texts, *drops, strict=True))
    expected = {(None, True, True): 0.05}  # What guidance subtracts.
    for text, share in (("", 0.525), ("words", 0.475)):
        for content in (False, True):
            for style in (False, True):
                images = (0.05 if content else 0.95) * (0.05 if style else 0.95)
                expected[text, content, style] = 0.95 * share * images
    assert states.keys() <= expected.keys()
    for state, share in expected.items():
        error = (share * (1 - share) / states.total()) ** 0.5
        assert states[state] / states.total() == pytest.approx(share, abs=4 * error), state


def test_the_joint_drop_is_the_very_state_that_guidance_subtracts(either_run):
    module, steps = stream(either_run, steps=40)
    batch = next(step.vanilla for step in steps if None in step.vanilla.prompts)
    row, backbone = batch.prompts.index(None), module.backbone
    features = module.encoders.features(batch.target)
    condition = Condition.of(module.objective.extractors, features, features, 0.0)
    in_training = module.adapter(
        condition.dropping(batch.draws["drop_content"], batch.draws["drop_style"])
    )
    in_sampling = module.adapter(condition._replace(omega=torch.ones(4)).for_guidance())
    for ours, theirs in zip(in_training[:2], in_sampling[:2], strict=True):
        for layer in ours:
            assert_close([one[row] for one in ours[layer]], [one[0] for one in theirs[layer]])
    options = {"device": "cpu", "num_images_per_prompt": 1, "do_classifier_free_guidance": True}
    negative = backbone.pipe.encode_prompt("", **options)[1]
    assert_close(backbone.encode_text(batch.prompts).tokens[row], negative[0])


def test_no_caption_names_a_style(tmp_path):
    captions = [
        "The image shows an oil painting of a mill, in the style of Renoir. It is impressionist.",
        "The image shows a black and white photo of a warm kitchen.",
        "The image shows an anime girl with violet hair, by Hayao Miyazaki.",
    ]
    for number in range(12):
        path = fill_folder(tmp_path / "in", 12) / f"{number}.txt"
        path.write_text(captions[number % 3])
    run(tmp_path / "run", "--until=adapter", f"curate.source={tmp_path / 'in'}", "adapter.steps=1")
    steps = stream(tmp_path / "run", "adapter.rendering_share=0.3", steps=150)[1]
    for term in ("vanilla", "consistency"):
        batches = filter(None, (getattr(step, term) for step in steps))
        prompts = {*batch.prompts for batch in batches}
        assert prompts == {None, "", "a mill", "a kitchen", "a girl with hair"}


def test_no_target_contradicts_its_reference(trained, smoke):
    module, kinds = trained[0], read_media(smoke)
    shards, seen = module.batches.styled.shards, Counter()
    metas = dict(shards.scan(shards.catalogue(RENDERINGS)))
    for step in range(300):
        for slot, sample in enumerate(module.schedule.samples(step, range(4)).consistency):
            triplet = module.batches.renderings.triplet(sample, 4 * step + slot)
            content, reference, target = (metas[sample_id] for sample_id in triplet[:3])
            assert reference["style"] == target["style"] != content["style"] == "original"
            assert content["content"] == target["content"] != reference["content"]
            assert (reference["strength"], target["strength"]) == (1, triplet.omega)
            crosses = kinds[reference["content"]] != kinds[target["content"]]
            seen[target["style"], crosses] += 1
    # A filter leaves a painting a painting. A LoRA of paintings makes one of either kind.
    assert seen["warm", True] == seen["violet", True] == 0
    assert min(seen["warm", False], seen["violet", False], seen["paint", True]) > 0
    assert not any(re.search("original", key) for s in trained[1] for key in s.consistency.keys)


def test_the_ip_adapter_baseline_weighs_its_terms_as_scadapter_does(smoke):
    losses = {"vanilla": torch.tensor(2.0), "consistency": torch.tensor(5.0)}
    for method in ("scadapter", "ip-adapter"):
        module = build_module(context_of(smoke, "adapter", f"method={method}"))
        assert module.total(losses).item() == pytest.approx(2.5)
