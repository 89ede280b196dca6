"""Contact sheets."""

from collections.abc import Mapping, Sequence

from PIL import Image, ImageDraw, ImageOps

from scadapter.data.grouping import in_batches

_LABEL = 20  # Pixels.
_COLUMNS = 10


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


def titled_sheet(groups: Mapping[str, Sequence[Image.Image]], side: int = 128) -> Image.Image:
    """Each group of thumbnails under its title, in rows of ten. Empty groups are left out."""
    parts = {
        title: contact_sheet(in_batches(images, _COLUMNS), side=side)
        for title, images in groups.items()
        if images
    }
    height = sum(_LABEL + part.height for part in parts.values())
    sheet, top = Image.new("RGB", (_COLUMNS * (side + 4) + 4, max(1, height)), "white"), 0
    for title, part in parts.items():
        ImageDraw.Draw(sheet).text((4, top + 5), title, "black", font_size=14)
        sheet.paste(part, (0, top + _LABEL))
        top += _LABEL + part.height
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
