"""The renderer `teacher`: the network in `models.teacher`, or else StyleID on the backbone."""

from typing import TYPE_CHECKING

lazy import torch

from scadapter.configs.errors import UserError
from scadapter.configs.extensions import Renderer
from scadapter.configs.fields import BaseConfig, Count
from scadapter.models.diffusion.renderers import RenderRequest
from scadapter.models.loading.weight_files import first_mismatch, locate_model, read_tensors
lazy from scadapter.models.baselines.styleid import StyleID
lazy from scadapter.models.diffusion.sampling import seeded
lazy from scadapter.models.teachers.network import Teacher

if TYPE_CHECKING:  # Reading a recipe imports this file, and must not import torch.
    from torch import Tensor


class TeacherConfig(BaseConfig):
    steps: Count = 20  # Of each of StyleID's two inversions, and of its sampling.


def load_teacher(location: str) -> Teacher:
    teacher, weights = Teacher(), read_tensors(locate_model("teacher", location))
    if mismatch := first_mismatch(weights, teacher.state_dict()):
        raise UserError(f"models.teacher, {location}, is not a teacher network: {mismatch}.")
    teacher.load_state_dict(weights)
    return teacher.requires_grad_(False).to(memory_format=torch.channels_last)


def render_with_teacher(request: RenderRequest) -> Tensor:
    pixels, references = request.pixels, request.references
    assert references is not None
    if location := request.recipe.models.teacher:
        teacher = load_teacher(location).to(pixels.device)
        shape = teacher.noise_shape(pixels[:1])
        noise = torch.cat([torch.randn(shape, generator=one) for one in seeded(request.seeds)])
        results = teacher(pixels, teacher.describe(references), noise)
    else:
        method = StyleID(request.backbone(), request.settings.steps)
        styles = method.invert(references, as_style=True)
        results = method.transfer(method.invert(pixels, as_style=False), [styles])
    return pixels.lerp(results.to(pixels), request.strength)


TEACHER = Renderer(
    title="a teacher, after paintings",
    render=render_with_teacher,
    settings=TeacherConfig,
    uses_reference=True,
)
