"""The kernel that finds a text's fastText features, and sums their rows of a table.

A token is what lies between ASCII white space or NULs. A text ends at its first `</s>`, or is given one.
Tokens that are labels are left out. The features are the tokens that are known words, the character n-grams
of each token, and the n-grams of tokens. `fasttext_table.py` lists them in plain Python.

A known word's row includes its character n-grams, and its slot in the hash table holds its fastText hash.
So only unknown tokens are read byte by byte. Words are told apart by a 64-bit key.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy.typing import NDArray

from dsir.simd.jit import Bytes, Floats, Integers, UInt32s, helper, kernel
from dsir.simd.vectors import (
    AHEAD,
    I32,
    I64,
    I128,
    WIDTH,
    Array,
    add,
    append_positions,
    count_bits,
    first_bits,
    fold_multiply,
    get,
    instruction,
    load8,
    matcher,
    multiply,
    prefetch,
    put,
)

# fastText's hashes: 32-bit FNV-1a of signed bytes, and the factor that chains those of tokens.
FNV_START = 2166136261
FNV_PRIME = 16777619
CHAIN = 116049371
END_OF_LINE = b"</s>"
LABEL_PREFIX = b"__label__"

_LOW_32 = 0xFFFFFFFF
_END_BYTES = int.from_bytes(END_OF_LINE, "little")
_END_BYTES_REVERSED = int.from_bytes(END_OF_LINE, "big")
_PREFIX_HEAD = int.from_bytes(LABEL_PREFIX[:8], "little")
_PREFIX_LAST = LABEL_PREFIX[8]
_WORD_START = ord("<")
_WORD_END = ord(">")
# Each has a space among its bytes, which no token has, so no token can make a factor of its key zero.
_KEY_START = 0x243F6A2085A308D3
_KEY_STIR = 0x2B7E152028AED2A7
# Row n keeps the first n of 16 bytes.
_KEEP_BYTES = np.frombuffer(b"".join((b"\xff" * n).ljust(16, b"\0") for n in range(17)), np.int64)
_ROWS_AT_ONCE = 256  # so that wide rows stay in the cache from their first columns to their last

_separators = matcher(b"\0", b"\t\r", b" ")


class FeatureTables(NamedTuple):
    """A model, as the kernel takes it."""

    slots: Integers  # the hash table that `index_words` fills
    word_count: int  # later entries of the hash table are labels
    word_features: UInt32s  # how many features each word's row is the sum of
    weights: NDArray[np.float32]  # the rows of the words and then of the buckets, end to end
    buckets: int
    # Empty, unless the model is pruned. Then for each 32 buckets, and one bucket more: in the low half a mask
    # of those that have a row, and in the high half the number of earlier ones that do.
    bucket_ranks: Integers
    word_ngrams: int
    min_chars: int
    max_chars: int
    skips_label_prefix: bool  # whether an unknown token that begins with `__label__` is a label


class FeatureScratch(NamedTuple):
    """Buffers for one document."""

    starts: UInt32s  # of each token
    ends: UInt32s
    keys: Integers  # of each token, and later the hash of the n-gram that begins with it
    hashes: UInt32s  # fastText's, of each token that is no label
    rows: UInt32s  # buckets, or the rows to be summed
    characters: UInt32s  # of the unknown tokens
    states: UInt32s  # the hash of the n-gram that begins at each character
    is_open: UInt32s  # whether that n-gram is still inside its token
    partial_sums: Floats  # one for each column

    @classmethod
    def allocate(cls, longest: int, columns: int) -> "FeatureScratch":
        """Allocate for documents of up to `longest` bytes. Pages that are never touched take no memory."""
        tokens = longest // 2 + 2 * WIDTH
        characters = longest + 3 * tokens
        return cls(
            starts=np.empty(tokens, np.uint32),
            ends=np.empty(tokens, np.uint32),
            keys=np.empty(tokens, np.int64),
            hashes=np.empty(tokens, np.uint32),
            rows=np.empty(characters, np.uint32),
            characters=np.empty(characters, np.uint32),
            states=np.empty(characters, np.uint32),
            is_open=np.empty(characters, np.uint32),
            partial_sums=np.empty(columns),
        )


@kernel
def index_words(data: Bytes, offsets: Integers, slots: Integers) -> None:
    """Put each string of a batch in a hash table of zeros, which has more than two items for each string.

    A slot is a key, and then a value: the fastText hash in the high half, and 1 + the index in the low half.
    fastText lists frequent words first, so those are found at the first try.
    """
    for entry in range(len(offsets) - 1):
        key = _key(data, offsets[entry], offsets[entry + 1])
        slot = _find(slots, key)
        put(slots, slot, key)
        put(slots, slot + 1, _hash(data, offsets[entry], offsets[entry + 1]) << 32 | entry + 1)


@kernel
def sum_features(
    data: Bytes,
    offsets: Integers,
    tables: FeatureTables,
    scratch: FeatureScratch,
    sums: Floats,
    counts: Integers,
) -> None:
    """Add each document's rows to its row of `sums`, and put its number of features in `counts`."""
    for document in range(len(counts)):
        start = offsets[document]
        tokens = _split(data, start, offsets[document + 1], scratch.starts, scratch.ends)
        tokens, rows, unknown = _look_up(data, start, tokens, tables, scratch)
        features = rows
        characters = 0
        longest = 0
        if tables.max_chars:
            features = 0
            for k in range(rows):
                features += get(tables.word_features, get(scratch.rows, k))
            characters, longest = _spell(data, start, unknown, scratch)
        # Step 0 has the words. Each later one has the n-grams of one length: of tokens, then of characters.
        token_steps = min(tables.word_ngrams, tokens)
        for step in range(token_steps + min(tables.max_chars, longest)):
            if step >= token_steps:
                length = step - token_steps + 1
                count = _bucket_characters(characters, length, tables, scratch)
            elif step:
                count = _bucket_tokens(tokens, step + 1, tables.buckets, scratch)
            else:
                count = 0
            if step:
                rows = _rows_of_buckets(count, tables, scratch.rows)
                features += rows
            _add_rows(tables.weights, scratch.rows, rows, scratch.partial_sums, sums[document])
        counts[document] = features


@helper
def _split(data: Bytes, start: int, stop: int, starts: UInt32s, ends: UInt32s) -> int:
    """Find the bounds of the tokens, counted from `start`. Returns the number of tokens."""
    started = ended = 0
    before = 1  # whether the byte before this vector is a separator
    for at in range(start, stop, WIDTH):
        prefetch(data, at + AHEAD)
        separators = _separators(data, at)
        changes = (separators ^ (separators << 1 | before)) & first_bits(min(stop - at, WIDTH))
        started = append_positions(changes & ~separators, at - start, starts, started)
        ended = append_positions(changes & separators, at - start, ends, ended)
        before = separators >> WIDTH - 1 & 1
    put(ends, ended, stop - start)
    return started


@helper
def _look_up(
    data: Bytes, start: int, tokens: int, tables: FeatureTables, scratch: FeatureScratch
) -> tuple[int, int, int]:
    """Fill `hashes`, list the known words in `rows`, and keep the bounds of the unknown tokens only.

    Returns how many there are of each. The end of the line counts, and labels do not.
    """
    starts, ends, keys, hashes, rows = scratch[:5]
    slots = tables.slots
    for t in range(tokens):
        key = _key(data, start + get(starts, t), start + get(ends, t))
        put(keys, t, key)
        prefetch(slots, _first_slot(slots, key))
    end_key = fold_multiply(_END_BYTES ^ _KEY_STIR, _KEY_START)
    put(keys, tokens, end_key)

    hashed = known = unknown = 0
    for t in range(tokens + 1):
        key = get(keys, t)
        value = get(slots, _find(slots, key) + 1)
        if value:
            word = (value & _LOW_32) - 1
            if word < tables.word_count:
                put(rows, known, word)
                known += 1
                put(hashes, hashed, value >> 32)
                hashed += 1
        elif key == end_key:
            put(hashes, hashed, _hash_more(FNV_START, _END_BYTES_REVERSED))
            hashed += 1
        else:
            first = get(starts, t)
            last = get(ends, t)
            if not (_has_label_prefix(data, start + first, last - first) and tables.skips_label_prefix):
                if tables.word_ngrams > 1:
                    put(hashes, hashed, _hash(data, start + first, start + last))
                hashed += 1
                put(starts, unknown, first)
                put(ends, unknown, last)
                unknown += 1
        if key == end_key:
            break
    return hashed, known, unknown


@helper
def _has_label_prefix(data: Bytes, at: int, size: int) -> bool:
    return load8(data, at) == _PREFIX_HEAD and size > 8 and get(data, at + 8) == _PREFIX_LAST


@helper
def _key(data: Bytes, at: int, stop: int) -> int:
    """Hash a token to 64 bits, 16 bytes a step."""
    state = _KEY_START
    while stop - at > 16:
        state = fold_multiply(load8(data, at) ^ _KEY_STIR, load8(data, at + 8) ^ state)
        at += 16
    low = load8(data, at) & get(_KEEP_BYTES, 2 * (stop - at))
    high = load8(data, at + 8) & get(_KEEP_BYTES, 2 * (stop - at) + 1)
    return fold_multiply(low ^ _KEY_STIR, high ^ state)


@helper
def _first_slot(slots: Integers, key: int) -> int:
    return _multiply_high(key, len(slots)) & ~1


@helper
def _find(slots: Integers, key: int) -> int:
    """Return where the slot of `key` begins, or else the empty slot that it would take."""
    slot = _first_slot(slots, key)
    while get(slots, slot) != key and get(slots, slot + 1):
        slot += 2
        if slot == len(slots):
            slot = 0
    return slot


@helper
def _hash(data: Bytes, start: int, stop: int) -> int:
    """Return fastText's hash of a token."""
    state = FNV_START
    for at in range(start, stop):
        state = _hash_byte(state, get(data, at))
    return state


@helper
def _hash_byte(state: int, byte: int) -> int:
    return multiply(state ^ (byte ^ 0x80) - 0x80, FNV_PRIME) & _LOW_32


@helper
def _hash_more(state: int, packed: int) -> int:
    """Go on with a hash through the four bytes of `packed`, from the highest. Zero bytes are left out."""
    for shift in range(24, -1, -8):
        byte = packed >> shift & 0xFF
        if byte:
            state = _hash_byte(state, byte)
    return state


@helper
def _spell(data: Bytes, start: int, tokens: int, scratch: FeatureScratch) -> tuple[int, int]:
    """Write the unknown tokens' characters, each token as `<token>` and with a zero on either side.

    A character is its bytes as one number. Returns the number of items, and the length of the longest token.
    """
    characters = scratch.characters
    put(characters, 0, 0)
    last = longest = 0
    for t in range(tokens):
        before = last
        last += 1
        packed = _WORD_START
        put(characters, last, packed)
        for at in range(start + get(scratch.starts, t), start + get(scratch.ends, t)):
            byte = get(data, at)
            continues = int(byte & 0xC0 == 0x80)
            packed = (packed << 8 & -continues | byte) & _LOW_32
            last += 1 - continues
            put(characters, last, packed)
        put(characters, last + 1, _WORD_END)
        put(characters, last + 2, 0)
        longest = max(longest, last + 1 - before)
        last += 2
    for k in range(last + 1):
        put(scratch.states, k, FNV_START)
        put(scratch.is_open, k, 1)
    return last + 1, longest


@helper
def _bucket_characters(items: int, length: int, tables: FeatureTables, scratch: FeatureScratch) -> int:
    """Lengthen the n-gram at each character to `length`, and put its bucket in `rows`. Returns how many.

    Where there is no n-gram, the bucket is one past the last. All is 32 bits wide, which LLVM vectorises.
    """
    characters = scratch.characters
    states = scratch.states
    is_open = scratch.is_open
    rows = scratch.rows
    count = items - length
    for k in range(count):
        character = get(characters, k + length - 1)
        put(states, k, _hash_more(get(states, k), character))
        put(is_open, k, get(is_open, k) & (character != 0))
    if length < tables.min_chars:
        return 0
    buckets = tables.buckets & _LOW_32
    reciprocal = _LOW_32 // buckets & _LOW_32
    for k in range(count):
        state = get(states, k)
        bucket = state - (multiply(state, reciprocal) >> 32 & _LOW_32) * buckets & _LOW_32
        bucket = min(bucket, bucket - buckets & _LOW_32)  # the quotient may be too low by one
        put(rows, k, bucket if get(is_open, k) else buckets)
    if length == 1:  # `<` and `>` are no n-grams by themselves
        for k in range(1, count):
            is_inner = (get(characters, k - 1) != 0) & (get(characters, k + 1) != 0)
            put(rows, k, get(rows, k) if is_inner else buckets)
    return count


@helper
def _bucket_tokens(tokens: int, length: int, buckets: int, scratch: FeatureScratch) -> int:
    """Lengthen the n-gram at each token to `length`, and put its bucket in `rows`. Returns how many."""
    chains = scratch.keys
    hashes = scratch.hashes
    rows = scratch.rows
    if length == 2:
        for t in range(tokens):
            put(chains, t, _signed(get(hashes, t)))
    reciprocal = _divide(-1, buckets)
    count = tokens - length + 1
    for t in range(count):
        chain = add(multiply(get(chains, t), CHAIN), _signed(get(hashes, t + length - 1)))
        put(chains, t, chain)
        bucket = add(chain, multiply(_multiply_high(chain, reciprocal), -buckets))
        put(rows, t, min(bucket, bucket - buckets & _LOW_32))  # the quotient may be too low by one
    return count


@helper
def _signed(value: int) -> int:
    return (value ^ 0x80000000) - 0x80000000


@helper
def _rows_of_buckets(count: int, tables: FeatureTables, rows: UInt32s) -> int:
    """Replace the buckets in `rows` with the rows of those that have one. Returns how many do."""
    kept = 0
    if not len(tables.bucket_ranks):
        for k in range(count):
            bucket = get(rows, k)
            put(rows, kept, tables.word_count + bucket)
            kept += bucket != tables.buckets
        return kept
    for k in range(count):
        bucket = get(rows, k)
        ranks = get(tables.bucket_ranks, bucket >> 5)
        earlier = (ranks >> 32) + count_bits(ranks & (1 << (bucket & 31)) - 1)
        put(rows, kept, tables.word_count + earlier)
        kept += ranks >> (bucket & 31) & 1
    return kept


@helper
def _add_rows(weights: NDArray[np.float32], rows: UInt32s, count: int, partial: Floats, sums: Floats) -> None:
    """Add the first `count` of `rows` to `sums`. The last vector of a row may overlap the one before it."""
    columns = len(sums)
    for first in range(0, count, _ROWS_AT_ONCE):
        stop = min(first + _ROWS_AT_ONCE, count)
        if columns >= 8:
            for column in range(0, columns, 8):
                _sum_8(weights, rows, first, stop, columns, min(column, columns - 8), partial)
        elif columns >= 4:
            for column in range(0, columns, 4):
                _sum_4(weights, rows, first, stop, columns, min(column, columns - 4), partial)
        else:
            for column in range(columns):
                _sum_1(weights, rows, first, stop, columns, column, partial)
        for column in range(columns):
            sums[column] += partial[column]


def _column_sum(lanes: int) -> Callable[[NDArray[np.float32], UInt32s, int, int, int, int, Floats], None]:
    """Make an instruction that sums `lanes` columns over `rows[first:stop]`, into those columns of `out`.

    Each column is summed in float64 and in the rows' order, so every processor rounds alike.
    """
    doubles = ir.VectorType(ir.DoubleType(), lanes)

    def emit(
        code: Any, weights: Array, rows: Array, first: Any, stop: Any, columns: Any, column: Any, out: Array
    ) -> None:
        total = cgutils.alloca_once_value(code, doubles([0.0] * lanes))
        with cgutils.for_range(code, stop, first) as loop:
            row = code.zext(rows.load(loop.index, I32), I64)
            bits = weights.load(code.add(code.mul(row, columns), column), ir.VectorType(I32, lanes))
            values = code.fpext(code.bitcast(bits, ir.VectorType(ir.FloatType(), lanes)), doubles)
            code.store(code.fadd(code.load(total), values), total)
        out.store(column, code.bitcast(code.load(total), ir.VectorType(I64, lanes)))

    made: Callable[..., None] = instruction(types.none, emit)
    return made


def _emit_multiply_high(code: Any, left: Any, right: Any) -> Any:
    product = code.mul(code.zext(left, I128), code.zext(right, I128))
    return code.trunc(code.lshr(product, I128(64)), I64)


_sum_1 = _column_sum(1)
_sum_4 = _column_sum(4)
_sum_8 = _column_sum(8)
# Both read their arguments as unsigned. The first gives the high half of the 128-bit product.
_multiply_high: Callable[[int, int], int] = instruction(types.int64, _emit_multiply_high)
_divide: Callable[[int, int], int] = instruction(types.int64, lambda code, a, b: code.udiv(a, b))
