"""Small untrained networks with the structure of SD1.5 and SDXL."""

from collections.abc import Iterable
from typing import Any

from diffusers import (
    AutoencoderKL,
    ControlNetModel,
    DDIMScheduler,
    StableDiffusionPipeline,
    StableDiffusionXLPipeline,
    UNet2DConditionModel,
)
from tokenizers.pre_tokenizers import ByteLevel
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection, CLIPTokenizer

from scadapter.models.stydiff.vdvae import Architecture

PROMPT_TOKENS = 8
TINY_VDVAE = Architecture("16x1,16d4,4d4,1x1", "1x1,4m1,4x1,16m4", 8, 4, 2, 3)
DEMO_VDVAE = Architecture(
    "64d2,32x1,32d2,16x1,16d2,8x1,8d2,4d4,1x1",
    "1x1,4m1,8m4,16m8,16x1,32m16,32x1,64m32",
    32,
    16,
    8,
    3,
)


def tokenizer(words: Iterable[str] = ()) -> CLIPTokenizer:
    """CLIP's byte-level tokenizer, with merges for `words` alone."""
    merges: dict[tuple[str, str], None] = {}
    for word in words:
        merges |= {(word[:end], word[end]): None for end in range(1, len(word) - 1)}
        merges[word[:-1], word[-1] + "</w>"] = None
    letters = sorted(ByteLevel.alphabet())
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), *map("".join, merges)]
    tokens += ["<|startoftext|>", "<|endoftext|>"]
    vocab = {token: number for number, token in enumerate(dict.fromkeys(tokens))}
    return CLIPTokenizer(vocab=vocab, merges=list(merges), model_max_length=PROMPT_TOKENS)


def _text_config(vocabulary: CLIPTokenizer, width: int) -> CLIPTextConfig:
    return CLIPTextConfig(
        vocab_size=len(vocabulary),
        hidden_size=width,
        intermediate_size=2 * width,
        projection_dim=width,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=PROMPT_TOKENS,
        bos_token_id=vocabulary.bos_token_id,
        eos_token_id=vocabulary.eos_token_id,
        pad_token_id=vocabulary.pad_token_id,
    )


def _vae(widths: tuple[int, ...], latent_channels: int) -> AutoencoderKL:
    return AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * len(widths),
        up_block_types=("UpDecoderBlock2D",) * len(widths),
        block_out_channels=widths,
        latent_channels=latent_channels,
        norm_num_groups=1,
        mid_block_add_attention=False,
        scaling_factor=0.5,
    )


def _unet(
    widths: tuple[int, ...], attention: tuple[bool, ...], channels: int, **settings: Any
) -> UNet2DConditionModel:
    prefixes = ["CrossAttn" if attends else "" for attends in attention]
    return UNet2DConditionModel(
        sample_size=32,
        in_channels=channels,
        out_channels=channels,
        down_block_types=tuple(f"{prefix}DownBlock2D" for prefix in prefixes),
        up_block_types=tuple(f"{prefix}UpBlock2D" for prefix in reversed(prefixes)),
        block_out_channels=widths,
        layers_per_block=1,
        norm_num_groups=2,
        **{"attention_head_dim": 2} | settings,
    )


def controlnet(unet: UNet2DConditionModel, embedding_widths: tuple[int, ...]) -> ControlNetModel:
    """A ControlNet for `unet`. Its zero convolutions are randomised, so that it has an effect."""
    network = ControlNetModel.from_unet(unet, conditioning_embedding_out_channels=embedding_widths)
    embedding = network.controlnet_cond_embedding
    for layer in [
        *network.controlnet_down_blocks,
        network.controlnet_mid_block,
        embedding.conv_out,
    ]:
        layer.reset_parameters()
    return network


def _sd(words: Iterable[str], unet: UNet2DConditionModel, **parts: Any) -> StableDiffusionPipeline:
    vocabulary = tokenizer(words)
    return StableDiffusionPipeline(
        unet=unet,
        tokenizer=vocabulary,
        text_encoder=CLIPTextModel(_text_config(vocabulary, unet.config.cross_attention_dim)),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
        **parts,
    )


def _scheduler(**settings: Any) -> DDIMScheduler:
    return DDIMScheduler(
        beta_start=0.00085,
        beta_end=0.012,
        beta_schedule="scaled_linear",
        clip_sample=False,
        steps_offset=1,
        **settings,
    )


def tiny_sd15() -> StableDiffusionPipeline:
    unet = _unet((16, 16, 32), (True, True, False), 4, cross_attention_dim=16)
    return _sd((), unet, vae=_vae((4, 8, 8), 4), scheduler=_scheduler())


def tiny_sdxl() -> StableDiffusionXLPipeline:
    vocabulary = tokenizer()
    unet = _unet(
        (16, 16, 32),
        (False, True, True),
        4,
        cross_attention_dim=8 + 16,
        transformer_layers_per_block=(1, 1, 2),
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=16 + 6 * 8,
    )
    return StableDiffusionXLPipeline(
        vae=_vae((4, 8, 8), 4),
        text_encoder=CLIPTextModel(_text_config(vocabulary, 8)),
        text_encoder_2=CLIPTextModelWithProjection(_text_config(vocabulary, 16)),
        tokenizer=vocabulary,
        tokenizer_2=vocabulary,
        unet=unet,
        scheduler=_scheduler(),
    )


def _zero_signal_scheduler() -> DDIMScheduler:
    """Predicts v, down to zero signal: a model this small learns dark and bright styles only so."""
    return _scheduler(
        prediction_type="v_prediction", rescale_betas_zero_snr=True, timestep_spacing="trailing"
    )


def demo(words: Iterable[str]) -> StableDiffusionPipeline:
    unet = _unet((48, 72, 88), (False, True, True), 8, cross_attention_dim=48)
    return _sd(words, unet, vae=_vae((16, 32, 48), 8), scheduler=_zero_signal_scheduler())


def painter() -> StableDiffusionPipeline:
    unet = _unet(
        (64, 80, 80), (False, True, True), 12, cross_attention_dim=64, attention_head_dim=4
    )
    return _sd((), unet, vae=_vae((16, 32, 48), 12), scheduler=_zero_signal_scheduler())


def painter_controlnet(unet: UNet2DConditionModel) -> ControlNetModel:
    """It has no attention, and so knows of no prompt."""
    shared = ("in_channels", "block_out_channels", "layers_per_block", "cross_attention_dim")
    return ControlNetModel(
        **{key: unet.config[key] for key in (*shared, "norm_num_groups")},
        down_block_types=("DownBlock2D",) * len(unet.down_blocks),
        mid_block_type="UNetMidBlock2D",
        conditioning_embedding_out_channels=(16, 40, 64),
    )
