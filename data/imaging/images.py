"""The image loader behind every command: any file in, upright 8-bit sRGB out."""

import io
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageCms, JpegImagePlugin

from scadapter.configs.errors import UserError

SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif"),
    *(".jpeg", ".jpg", ".mpo", ".png", ".tif", ".tiff", ".webp"),
)
MAX_PIXELS = 250_000_000
# Pillow knows many more formats, among them EPS, which it would hand to Ghostscript.
_FORMATS = ("JPEG", "JPEG-WITHOUT-DPI", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "GIF", "BMP")
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class _JpegWithoutDpi(JpegImagePlugin.JpegImageFile):
    """Pillow refuses a whole JPEG if the resolution in its EXIF is damaged. We do not need that."""

    def _read_dpi_from_exif(self) -> None:
        pass


Image.register_open("JPEG-WITHOUT-DPI", _JpegWithoutDpi, lambda start: start[:2] == b"\xff\xd8")
pillow_heif.register_heif_opener()
Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2  # Pillow warns at this, and refuses twice as many.
warnings.simplefilter("ignore", Image.DecompressionBombWarning)


class BadSampleError(Exception):
    """One sample cannot be used. The text is short and general, so that causes can be counted."""


class Decoded(NamedTuple):
    image: Image.Image
    full_size: tuple[int, int]  # Width and height, upright, before any shrinking.


def is_image_name(name: str) -> bool:
    return name.lower().endswith(SUFFIXES) and not name.rpartition("/")[2].startswith(".")


def walk_files(folder: Path) -> Iterator[str]:
    """The path below `folder` of each file that is not hidden, following links once."""
    seen = set()
    for root, folders, files in os.walk(folder, followlinks=True):
        real = os.path.realpath(root)
        visible = (name for name in folders if not name.startswith(".") and name != "__MACOSX")
        folders[:] = [] if real in seen else sorted(visible)
        if real not in seen:
            seen.add(real)
            prefix = f"{Path(root).relative_to(folder)}/".removeprefix("./")
            yield from (prefix + name for name in sorted(files) if not name.startswith("."))


def find_images(folder: Path) -> list[Path]:
    return [folder / name for name in walk_files(folder) if is_image_name(name)]


def load_image(path: Path, short_side: int | None = None, ground: str = "white") -> Decoded:
    """`decode_image` for a file that the user named, so a bad one is an error."""
    try:
        return decode_image(path, short_side, ground)
    except BadSampleError as error:
        raise UserError(f"Cannot read {path}: {error}.") from None


def decode_image(
    source: Path | bytes, short_side: int | None = None, ground: str = "white"
) -> Decoded:
    """The image as a viewer shows it, shrunk (never enlarged) to `short_side` if given."""
    try:
        file = io.BytesIO(source) if isinstance(source, bytes) else source
        with Image.open(file, formats=_FORMATS) as image:
            short, long = sorted(image.size)
            result = as_srgb(image, short_side, ground)
    except Image.DecompressionBombError:
        raise BadSampleError(f"over the limit of {MAX_PIXELS // 10**6} megapixels") from None
    except Image.UnidentifiedImageError:
        raise BadSampleError("not an image") from None
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise BadSampleError(str(error.strerror).lower()) from None
    except Exception:  # Pillow's decoders meet damage with errors of every kind.
        raise BadSampleError("a damaged or cut image") from None
    return Decoded(result, (long, short) if result.width > result.height else (short, long))


def as_srgb(
    image: Image.Image, short_side: int | None = None, ground: str = "white"
) -> Image.Image:
    """Apply the EXIF rotation and the ICC profile, and put transparent parts on `ground`."""
    # A JPEG can be decoded at 1/2, 1/4 or 1/8. Its last row and column may then be fractions.
    draft = image.draft(None, (short_side, short_side)) if short_side else None
    image.load()  # TIFF turns itself upright here, and then forgets its orientation.
    turn = _TURNS.get(_orientation(image))
    profile = image.info.get("icc_profile")
    image = _to_eight_bits(image)
    if image.has_transparency_data:
        image = image.convert("RGBA").convert("LA" if image.mode in ("1", "L", "LA") else "RGBA")
    elif image.mode not in ("L", "RGB", "CMYK"):
        image = image.convert("RGB")
    if short_side and min(image.size) > short_side:
        scale = short_side / min(image.size)
        size = (round(image.width * scale), round(image.height * scale))
        # For shrinking, Hamming's window is about as good as bicubic, at bilinear's cost.
        image = image.resize(size, Image.Resampling.HAMMING, draft and draft[1])
    alpha = image.getchannel("A") if image.mode.endswith("A") else None
    rgb = _apply_profile(image.convert(image.mode[:-1]) if alpha else image, profile)
    if alpha:
        rgb = Image.composite(rgb, Image.new("RGB", rgb.size, ground), alpha)
    rgb.info.clear()
    return rgb if turn is None else rgb.transpose(turn)


def _orientation(image: Image.Image) -> int:
    """`ImageOps.exif_transpose` would also write the other tags anew, and fail on a damaged one."""
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:
        return 1


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips 16-bit grey to white, and floats to black."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image)
    scale = np.float32(1 / 257 if image.mode != "F" else 255 if values.max() <= 1 else 1)
    grey = (values * scale).round().clip(0, 255).astype(np.uint8)
    grey[values == image.info.get("transparency", -1)] = 255
    return Image.fromarray(grey)


def _apply_profile(image: Image.Image, profile: bytes | None) -> Image.Image:
    converted = None
    if profile:
        try:
            converted = ImageCms.profileToProfile(
                image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
            )
        except ImageCms.PyCMSError:  # Viewers, too, ignore a profile that does not fit.
            converted = None
    return converted or image.convert("RGB")


def to_jpeg(image: Image.Image, quality: int = 95) -> bytes:
    """Encode a JPEG without chroma subsampling, since colour is style."""
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality, subsampling=0)
    return buffer.getvalue()
