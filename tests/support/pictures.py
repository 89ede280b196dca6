"""Pictures that tests make for themselves."""

import io
import resource
import struct
import zlib

import numpy as np
from PIL import Image


def picture(seed=0, size=(64, 48)):
    """Smooth, colourful, and different for each seed."""
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def encoded(image, kind="JPEG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def fill_folder(folder, count, size=(64, 48)):
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        picture(number, size).save(folder / f"{number}.jpg")
    return folder


def distance(first, second):
    """The mean difference, in levels of 255."""
    assert first.size == second.size
    return np.abs(np.asarray(first, float) - np.asarray(second, float)).mean()


HUGE_SIDE = 75_000  # 5.6 GB once decoded.


def leave_no_room_for_the_huge_png():
    """The limit counts reserved addresses too, of which the libraries alone take about 2 GB."""
    resource.setrlimit(resource.RLIMIT_DATA, (HUGE_SIDE**2, HUGE_SIDE**2))


def huge_png(side):
    """A valid, black, one-bit PNG, made without holding its pixels."""

    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    packer, row = zlib.compressobj(), bytes(1 + (side + 7) // 8)
    data = b"".join(packer.compress(row) for _ in range(side)) + packer.flush()
    header = struct.pack(">IIBBBBB", side, side, 1, 0, 0, 0, 0)
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", data) + chunk(b"IEND", b"")
    )
