"""Contact sheets."""

from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageOps

_LABEL = 20  # Pixels.


def thumbnail_side(resolution: int) -> int:
    return min(256, max(128, resolution))


def contact_sheet(
    rows: Sequence[Sequence[Image.Image | None]],
    columns: Sequence[str] = (),
    side: int = 128,
    gap: int = 4,
) -> Image.Image:
    """A grid of square thumbnails, with a blank for each None and `columns` as headings."""
    top, pitch = _LABEL if columns else 0, side + gap
    count = max(len(columns), *map(len, rows), 1)
    sheet = Image.new("RGB", (count * pitch + gap, top + len(rows) * pitch + gap), "white")
    for column, label in enumerate(columns):
        centre = (gap + column * pitch + side // 2, gap + _LABEL // 2)
        ImageDraw.Draw(sheet).text(centre, label, "black", anchor="mm", font_size=13)
    for row, images in enumerate(rows):
        for column, image in enumerate(images):
            if image:
                corner = (gap + column * pitch, top + gap + row * pitch)
                sheet.paste(ImageOps.fit(image, (side, side), Image.Resampling.LANCZOS), corner)
    return sheet


def crossed_out(image: Image.Image) -> Image.Image:
    marked = image.copy()
    ImageDraw.Draw(marked).line([(0, 0), marked.size], "red", max(2, marked.width // 40))
    return marked


def with_inset(result: Image.Image, reference: Image.Image) -> Image.Image:
    """The result's centre square, with the reference small in a corner."""
    side = min(result.size)
    square = contact_sheet([[result]], side=side, gap=0)
    inset = contact_sheet([[reference]], side=side // 3, gap=1)
    square.paste(inset, (0, side - inset.height))
    return square
