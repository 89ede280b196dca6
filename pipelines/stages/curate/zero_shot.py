"""Whether an image is a photo, a painting or neither, by CLIP and with no threshold.

Each class is one subject in one medium, as the mean of several wordings. Photos and paintings have
the same subjects, so that what an image shows does not decide its kind. A kind's probability is the
sum over its classes.
"""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import normalize

from scadapter.data.datasets.captions import Medium
from scadapter.data.seeds import derive_seed
from scadapter.data.storage.files import read_json, write_json
from scadapter.data.storage.shards import Meta, SampleId
from scadapter.pipelines.runtime.context import Context
from scadapter.pipelines.runtime.embedding import Embedder
from scadapter.pipelines.runtime.run_files import read_inputs

_LOGIT_SCALE = 100  # CLIP's training ends at this cap.
_SUBJECTS = (
    *("a landscape", "a building or a street", "people", "a person", "an animal"),
    *("plants or flowers", "food", "a room", "an everyday object", "the sea"),
)
_NEITHER = (
    *("a page of text", "a handwritten document", "a map", "a diagram", "a pencil drawing"),
    *("a museum specimen with a label and a ruler", "a pressed plant on a herbarium sheet"),
    "a black and white engraving",
)
_PHOTO = ("a photo of", "a snapshot of", "a low resolution photograph of", "a stock photo of")
_PAINTING = (
    *("a painting of", "an oil painting of", "an old master painting of"),
    *("an impressionist painting of", "a watercolor painting of"),
)
_COLOUR_PRINT = (
    *("a colorful illustration of", "a hand-colored print of", "a vintage color illustration of"),
)
_MEDIA: tuple[tuple[Medium, tuple[str, ...], tuple[str, ...]], ...] = (
    ("photo", _PHOTO, _SUBJECTS),
    ("painting", _PAINTING, _SUBJECTS),
    ("painting", _COLOUR_PRINT, _SUBJECTS),
    ("other", ("a scan of", "a photo of", "", "an image of"), _NEITHER),
)


class ZeroShot:
    """Classifies samples by medium. Verdicts are saved by shard, as on a CPU they take hours."""

    def __init__(self, context: Context) -> None:
        self.embedder, self.shards = Embedder(context), context.shards()
        clip = (context.recipe.models.clip, read_inputs(context.folder).get("models.clip"))
        self.folder = context.folder / "zero-shot" / f"{derive_seed(*clip, _MEDIA):x}"

    @cached_property
    def classes(self) -> dict[Medium, Tensor]:
        """Unit vectors: (classes, embedding) for each kind."""
        classes: dict[Medium, list[Tensor]] = {}
        for kind, wordings, subjects in _MEDIA:
            for subject in subjects:
                texts = self.embedder.texts([f"{one} {subject}".strip() for one in wordings])
                classes.setdefault(kind, []).append(normalize(texts.mean(0), dim=0))
        return {kind: torch.stack(vectors) for kind, vectors in classes.items()}

    def classify(self, embeddings: Tensor) -> list[Medium]:
        """The likeliest kind for each of these unit vectors."""
        logits = [(_LOGIT_SCALE * embeddings @ one.T).logsumexp(1) for one in self.classes.values()]
        return [list(self.classes)[best] for best in torch.stack(logits).argmax(0).tolist()]

    def __call__(self, samples: list[tuple[SampleId, Meta]]) -> dict[SampleId, Medium]:
        """The kind of each of these samples, which are all of one shard."""
        path = self.folder / f"{samples[0][0].shard}.json"
        known = read_json(path) if path.exists() else {}
        if new := {
            meta["key"]: sample_id for sample_id, meta in samples if meta["key"] not in known
        }:
            sample_ids = list(new.values())
            embeddings = self.embedder.images(sample_ids, lambda one: self.shards.read(one).image())
            known.update(zip(new, self.classify(embeddings), strict=True))
            write_json(path, known, indent=None)
        return {sample_id: known[meta["key"]] for sample_id, meta in samples}
