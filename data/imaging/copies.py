"""Perceptual hashes, by which an image that was resized or saved again is known as the same one.

A hash is 256 bits. Each is the sign of a fixed random projection of a small thumbnail's spectrum,
so the share of bits in which two hashes differ estimates the angle between their spectra. In
arrays, a hash is a row of four uint64. Stored hashes depend on every constant here.
"""

import functools
import hashlib
from collections.abc import Iterable

import numpy as np
from PIL import Image

# Bits in which two hashes may differ. Copies differ in about 5, and distinct photos in 80 or more.
SURELY_SAME = 24  # For dropping a copy, where a mistake loses an image.
MAYBE_SAME = 44  # For guarding a test image, where a miss spoils a score.
_BITS, _SIDE = 256, 48
_LUMA, _CHROMA = 16, 3  # Frequencies that are kept, along each axis.
_KNEE = 2 * _SIDE**2  # Amplitudes above this count by their logarithm.
_ORDERS, _NEIGHBOURS = 16, 3


def perceptual_hash(image: Image.Image) -> str:
    """64 hex digits, for an upright RGB image of any size."""
    thumbnail = image.resize((_SIDE, _SIDE), Image.Resampling.HAMMING).convert("YCbCr")
    cosines, projection = _transforms()
    spectra = cosines @ (np.asarray(thumbnail, float).transpose(2, 0, 1) - 127.5) @ cosines.T
    # Amplitudes fall with frequency. Evened out, detail counts as much as the layout does. The mean
    # colour counts for little, and decides only between images that have no detail.
    spectra *= np.hypot(*np.indices((_LUMA, _LUMA))).clip(min=0.1)
    features = np.concatenate([spectra[0].ravel(), spectra[1:, :_CHROMA, :_CHROMA].ravel()])
    # Or one strong outline would make the same image of all coins, or all pages of a book.
    features = np.sign(features) * np.log1p(np.abs(features) / _KNEE)
    return np.packbits(projection @ features > 0).tobytes().hex()


@functools.cache
def _transforms() -> tuple[np.ndarray, np.ndarray]:
    """The DCT's rows, and the projection. SHAKE draws it, as NumPy's streams may change."""
    cosines = np.cos(np.outer(np.arange(_LUMA), np.arange(_SIDE) + 0.5) * np.pi / _SIDE)
    stream = hashlib.shake_256(b"scadapter").digest(_BITS * (_LUMA**2 + 2 * _CHROMA**2))
    return cosines, np.frombuffer(stream, np.uint8).reshape(_BITS, -1) - 127.5


def as_array(hashes: Iterable[str]) -> np.ndarray:
    """(N, 4) uint64."""
    return np.frombuffer(bytes.fromhex("".join(hashes)), "<u8").reshape(-1, 4)


def find_matches(hashes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Every (row of `hashes`, row of `others`) that may be one image, as an array (pairs, 2).

    None is missed. The time grows with the product of the two counts, so `others` should be few.
    """
    pairs = [np.empty((0, 2), np.int64)]
    step = max(1, 2**18 // max(1, len(others)))  # So that a block stays in the processor's cache.
    for start in range(0, len(hashes), step):
        block = hashes[start : start + step]
        # Half of the bits are enough to rule out nearly every pair.
        half = sum(np.bitwise_count(block[:, word, None] ^ others[:, word]) for word in (0, 1))
        rows, columns = np.divmod(np.flatnonzero(half <= MAYBE_SAME), max(1, len(others)))
        same = _distance(block[rows], others[columns]) <= MAYBE_SAME
        pairs.append(np.stack([start + rows[same], columns[same]], 1))
    return np.concatenate(pairs)


def find_originals(hashes: np.ndarray) -> np.ndarray:
    """For each row, an earlier row of which it is a copy, or else its own number.

    The rows are sorted in several orders, each led by other bits, and compared with their
    neighbours alone (Charikar, 2002). That takes N log N, and may miss a rare, distant copy.
    """
    originals = np.arange(len(hashes))
    for order in range(_ORDERS):
        left = np.flatnonzero(originals == np.arange(len(hashes)))
        word, shift = divmod(order * _BITS // _ORDERS, 64)
        lead = hashes[left, word] << shift | hashes[left, (word + 1) % 4] >> 64 - shift
        rows = left[np.argsort(lead, kind="stable")]
        ranked = hashes[rows]
        for gap in range(1, _NEIGHBOURS + 1):
            same = np.flatnonzero(_distance(ranked[:-gap], ranked[gap:]) <= SURELY_SAME)
            earlier, later = np.sort([rows[same], rows[same + gap]], 0)
            np.minimum.at(originals, later, earlier)
    return originals


def _distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.bitwise_count(first ^ second).sum(1, np.uint16)
