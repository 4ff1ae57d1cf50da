"""Cutting rows into the pieces that a proxy's text is sampled in, so that a few books cannot fill a sample.

Each piece has a random key, which by default depends on its row's text alone. A sample is the pieces with the
lowest keys.
"""

import numpy as np

from dsir.batch import Batch
from dsir.features.hashing import digests
from dsir.sampling import RowSample, uniform
from dsir.simd.jit import Floats, Integers

PIECE_BYTES = 4096
# Scattered short pieces are more varied than whole rows, so a large selection's sample would beat a small
# one's. Where samples compete, pieces are this long, which leaves nearly all rows whole.
LONG_PIECE_BYTES = 64 << 10
_KEY_LABEL = "census"  # hashed into the pieces' keys, so another label would give another sample


def piece_keys(row_hashes: Integers, sizes: Integers, piece_bytes: int) -> tuple[Floats, Integers, Integers]:
    """Return the key, the row and the offset of each piece of rows with these hashes and `sizes` in bytes."""
    rows = np.repeat(np.arange(len(sizes)), -(-sizes // piece_bytes))
    offsets = (np.arange(len(rows)) - np.searchsorted(rows, rows)) * piece_bytes
    return uniform(row_hashes[rows] + offsets, _KEY_LABEL), rows, offsets


def pieces_within(
    batch: Batch, key_limits: Floats | float, piece_bytes: int, row_numbers: Integers | int = 0
) -> tuple[RowSample, Integers]:
    """Cut rows into pieces. Return the pieces whose keys are within their row's limit, and those rows.

    The copies of a row are all taken or all left, unless they have different `row_numbers`.
    """
    row_hashes = digests(batch)[:, 0]
    keys, rows, offsets = piece_keys(row_hashes + row_numbers, batch.sizes, piece_bytes)
    kept = keys <= np.broadcast_to(key_limits, len(batch))[rows]
    rows = rows[kept]
    row_ends = batch.offsets[rows + 1]
    cuts = np.minimum(batch.offsets[rows] + offsets[kept] + [[0], [piece_bytes]], row_ends)
    for _ in range(3):  # back to the start of a UTF-8 character
        cuts -= (cuts < row_ends) & (batch.data[cuts] >> 6 == 0b10)
    texts = Batch.gather(batch.data, cuts[0], cuts[1] - cuts[0])
    return RowSample(text=texts, key=keys[kept], row_hash=row_hashes[rows], offset=offsets[kept]), rows


def shuffled_text(pieces: RowSample, seed: int) -> str:
    """Join pieces into one text, with their rows in a random order and a line break before each row.

    The copies of a row are placed apart, and so are the parts of a row that is longer than a long piece.
    """
    if not len(pieces):
        return ""
    pieces = pieces.take(np.argsort(pieces["row_hash"] + pieces["offset"]))
    piece_hashes = pieces["row_hash"] + pieces["offset"]
    copy_numbers = np.arange(len(pieces)) - np.searchsorted(piece_hashes, piece_hashes)
    part_offsets = pieces["offset"] - pieces["offset"] % LONG_PIECE_BYTES
    row_keys = uniform(pieces["row_hash"] + part_offsets + copy_numbers, "proxy text", seed)
    order = np.lexsort([pieces["offset"], row_keys])
    starts_row = np.diff(row_keys[order], prepend=-1) != 0
    texts = pieces.texts
    return "".join(
        "\n" * starts + texts[k] for k, starts in zip(order.tolist(), starts_row.tolist(), strict=True)
    )
