"""The loss of one batch (Eq. 9 and 10), on cached features or on pixels."""

from torch import Tensor

from scadapter.data.batches import Batch
from scadapter.models.adapter import Condition, PromptAdapter
from scadapter.models.backbone import Backbone
from scadapter.models.extractors import Extractors
from scadapter.models.losses import Noised, denoising_loss
from scadapter.pipelines.encoders import Encoders


class Frozen:
    """The frozen models. They are kept out of the module, so that no engine casts or saves them."""

    def __init__(
        self, backbone: Backbone, encoders: Encoders, extractors: Extractors, noise_shift: float
    ) -> None:
        self.backbone, self.encoders, self.noise_shift = backbone, encoders, noise_shift
        self.extractors = extractors.to(backbone.device)

    def condition(self, batch: Batch) -> Condition:
        """Eq. 9 has the image's own style alone; Eq. 10 blends in the reference's, by omega."""
        features = self.encoders.features(batch.content or batch.target)
        references = self.extractors.style(features)
        if batch.references:
            references = self.extractors.style(self.encoders.features_of_each(batch.references))
        return Condition.of(self.extractors, features, references[:, None], batch.draws["omega"])

    def loss(self, adapter: PromptAdapter, batch: Batch) -> Tensor:
        """The loss of each sample."""
        draws = batch.draws | {"frame": batch.target["frame"]}
        condition = self.condition(batch).dropping(draws["drop_content"], draws["drop_style"])
        moments, text = (
            self.encoders.moments(batch.target),
            self.backbone.encode_tokens(batch.prompts),
        )
        noised = Noised.drawn(self.backbone, moments, draws, text, self.noise_shift)
        return denoising_loss(self.backbone, noised, adapter(condition).as_kwargs())
