import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, ImageOps

from scadapter.data.imaging.images import BadSampleError, decode_image, find_images
from tests.support.pictures import distance, encoded, huge_png, picture

T = Image.Transpose
# What a camera stores, for each EXIF orientation, of an upright scene.
STORED = {2: T.FLIP_LEFT_RIGHT, 3: T.ROTATE_180, 4: T.FLIP_TOP_BOTTOM, 5: T.TRANSPOSE}
STORED |= {6: T.ROTATE_90, 7: T.TRANSVERSE, 8: T.ROTATE_270}


def decoded(content, short_side=None):
    image = decode_image(content, short_side).image
    assert image.mode == "RGB"
    return image


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", STORED)
def test_every_orientation_comes_out_upright(orientation, kind):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    content = encoded(picture().transpose(STORED[orientation]), kind, exif=exif)
    assert distance(decoded(content), picture()) < 6
    small = decode_image(content, 12)
    assert (small.image.size, small.full_size) == ((16, 12), (64, 48))


def test_damaged_exif_never_costs_the_picture():
    exif = Image.Exif()
    exif.update({274: 6, 271: "Make", 282: 72.0, 306: "2020:01:01 00:00:00"})
    exif.get_ifd(ExifTags.IFD.Exif).update({33434: 0.01, 34855: 100})
    sound, rng = exif.tobytes(), np.random.default_rng(0)
    for _ in range(300):
        damaged = bytearray(sound)
        damaged[rng.integers(14, len(sound))] = rng.integers(13)
        assert sorted(decoded(encoded(picture(), exif=bytes(damaged))).size) == [48, 64]


@pytest.mark.parametrize("kind", ["AVIF", "HEIF", "WEBP", "TIFF", "BMP", "GIF"])
def test_each_format(kind):
    assert distance(decoded(encoded(picture(), kind)), picture()) < 7


@pytest.mark.parametrize(("mode", "kind"), [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("P", "PNG")])
def test_cmyk_and_palettes(mode, kind):
    converted = picture().convert(mode, palette=Image.Palette.ADAPTIVE)
    assert distance(decoded(encoded(converted, kind)), picture()) < 7


@pytest.mark.parametrize(
    ("dtype", "white", "kind"), [("<u2", 65535, "PNG"), (">u2", 65535, "TIFF"), ("<f4", 1, "TIFF")]
)
def test_deep_grey_keeps_its_tones(dtype, white, kind):
    grey = ImageOps.grayscale(picture())
    deep = Image.fromarray((np.asarray(grey) / 255 * white).astype(dtype))
    assert distance(decoded(encoded(deep, kind)), grey.convert("RGB")) < 0.1


def test_transparency_goes_onto_white():
    half = Image.new("RGBA", (4, 4), (0, 0, 200, 128))
    assert decoded(encoded(half, "PNG")).getpixel((0, 0)) == (127, 127, 227)
    assert decoded(encoded(Image.new("LA", (4, 4)), "PNG")).getpixel((0, 0)) == (255, 255, 255)
    for mode in ("P", "L", "I;16"):
        keyed = encoded(Image.new(mode, (4, 4)), "PNG", transparency=0)
        assert decoded(keyed).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG"])
def test_an_animation_gives_its_first_frame(kind):
    content = encoded(picture(1), kind, save_all=True, append_images=[picture(2)])
    assert distance(decoded(content), picture(1)) < 7


def test_an_icc_profile_is_applied():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    stored = Image.merge("RGB", picture().split()[::-1])
    assert distance(decoded(encoded(stored, "PNG", icc_profile=swapped)), picture()) < 1
    assert distance(decoded(encoded(picture(), "PNG", icc_profile=b"junk")), picture()) == 0


def test_shrinking_a_large_jpeg_matches_a_full_decode():
    large = picture(size=(1600, 1200))
    assert distance(decoded(encoded(large, quality=95), 96), large.resize((128, 96))) < 2


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"<html>Not found</html>", "not an image"),
        (b"", "not an image"),
        (encoded(picture(size=(640, 480)))[:3000], "damaged or cut"),
        (huge_png(16_000), "250 megapixels"),
        (huge_png(30_000), "250 megapixels"),
    ],
    ids=["html", "empty", "cut", "large", "huge"],
)
def test_a_bad_file_gives_its_reason(content, reason):
    with pytest.raises(BadSampleError, match=reason):
        decode_image(content)


def test_images_are_found_in_any_case_and_script_but_not_hidden(tmp_path):
    wanted = ["a.v1.JPG", "sub/b c.HeIc", "日本/é.webp"]
    for name in [*wanted, "._a.v1.JPG", ".git/d.png", "__MACOSX/e.jpg", "f.txt"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "sub" / "loop").symlink_to(tmp_path)
    assert find_images(tmp_path) == [tmp_path / name for name in wanted]
