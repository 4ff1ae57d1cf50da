"""The kernel that finds a text's fastText features, and sums their rows of a table.

A token is what lies between ASCII white space or NULs. A text ends at its first `</s>`, or is given one.
Tokens that are labels are left out. The features are the tokens that are known words, the character n-grams
of each token, and the n-grams of tokens. `table.py` lists them in plain Python.

A known word's row includes its character n-grams, so only those of unknown tokens are hashed. Each step is a
loop of its own with few branches, so that many of its reads from memory are under way at once.

Words are found in a hash table, whose slot has 37 bits of a word's key and 1 + the word's index, or is zero.
So about one unknown token in 10^11 is taken for a word.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dsir.scorers.fasttext.vectors import (
    FNV_PRIME,
    below,
    divide,
    hash_characters,
    hash_tails,
    multiply_high,
    sum_1_column,
    sum_4_columns,
    sum_8_columns,
)
from dsir.simd.jit import Bytes, Floats, Integers, UInt32s, helper, kernel
from dsir.simd.vectors import (
    AHEAD,
    LANES,
    WIDTH,
    add,
    append_positions,
    append_words,
    count_bits,
    first_bits,
    fold_multiply,
    get,
    load8,
    matcher,
    multiply,
    prefetch,
    put,
)

# fastText hashes a string by 32-bit FNV-1a of its signed bytes, and chains the hashes of tokens by a factor.
FNV_START = 2166136261
CHAIN = 116049371
END_OF_LINE = b"</s>"
LABEL_PREFIX = b"__label__"
SLOT_GROUP = 4  # slots that are searched at once
_ENTRY_BITS = 25  # a dictionary of fastText's has at most 30 million entries
MAX_ENTRIES = (1 << _ENTRY_BITS) - 1

_LOW_32 = 0xFFFFFFFF
_END_BYTES = int.from_bytes(END_OF_LINE, "little")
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
# The first two bytes of `</s>` and of `__label__`.
_first_of_marker = matcher(b"<", b"_")
_second_of_marker = matcher(b"/", b"_")


class FeatureTables(NamedTuple):
    """A model, as the kernel takes it."""

    slots: Integers  # the hash table that `index_words` fills
    word_count: int  # later entries of the hash table are labels
    word_features: UInt32s  # how many features each word's row is the sum of
    weights: NDArray[np.float32]  # the rows of the words and then of the buckets, end to end
    buckets: int
    # Empty, unless the model is pruned. Then for each 32 buckets: in the low half a mask of those that have
    # a row, and in the high half the number of earlier ones that do.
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
    hashes: UInt32s  # fastText's, of each token
    tails: Integers  # the last 1 to 16 bytes of each token, as two words
    entries: UInt32s  # each token's index in the dictionary, or -1
    rows: UInt32s  # buckets, or the rows to be summed
    characters: UInt32s  # of the unknown tokens
    states: UInt32s  # the hash of the n-gram that begins at each character
    is_open: UInt32s  # whether that n-gram is still inside its token
    partial_sums: Floats  # one for each column

    @classmethod
    def allocate(cls, longest: int, columns: int, has_characters: bool) -> "FeatureScratch":
        """Allocate for documents of up to `longest` bytes. Pages that are never touched take no memory."""
        tokens = longest // 2 + 2 * WIDTH
        characters = longest + 3 * tokens if has_characters else 0
        return cls(
            starts=np.empty(tokens, np.uint32),
            ends=np.empty(tokens, np.uint32),
            keys=np.empty(tokens, np.int64),
            hashes=np.empty(tokens, np.uint32),
            tails=np.empty(2 * tokens, np.int64),
            entries=np.empty(tokens, np.uint32),
            rows=np.empty(max(tokens, characters), np.uint32),
            characters=np.empty(characters, np.uint32),
            states=np.empty(characters, np.uint32),
            is_open=np.empty(characters, np.uint32),
            partial_sums=np.empty(columns),
        )


@kernel
def index_words(data: Bytes, offsets: Integers, slots: Integers) -> None:
    """Put each string of a batch in a hash table of zeros, which has whole groups and some slots to spare."""
    for entry in range(len(offsets) - 1):
        key = _read_token(data, offsets[entry], offsets[entry + 1])[0]
        put(slots, _find(slots, key), _tag(key) | entry + 1)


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
        tokens, has_markers = _split(data, start, offsets[document + 1], scratch.starts, scratch.ends)
        _hash_tokens(data, start, tokens, tables, scratch)
        tokens += 1  # the end of the line
        if _look_up(tokens, tables.slots, scratch) >= tables.word_count or has_markers:
            tokens = _drop_labels(data, start, tokens, tables, scratch)

        rows = _keep_below(scratch.entries, tokens, tables.word_count, scratch.rows)
        _add_rows(tables.weights, 0, rows, scratch, sums[document])
        features = rows
        items = 0
        longest = 0
        if tables.max_chars:
            features = 0
            for k in range(rows):
                features += get(tables.word_features, get(scratch.rows, k))
            items, longest = _spell(data, start, tokens - 1, tables.word_count, scratch)

        # Each step has the n-grams of one length: first of tokens, and then of characters.
        token_steps = min(tables.word_ngrams, tokens) - 1
        for step in range(token_steps + min(tables.max_chars, longest)):
            if step < token_steps:
                count = _bucket_tokens(tokens, step + 2, tables.buckets, scratch)
            else:
                count = _bucket_characters(items, step - token_steps + 1, tables, scratch)
            rows = _keep_below(scratch.rows, count, tables.buckets, scratch.rows)
            if len(tables.bucket_ranks):
                rows = _keep_unpruned(scratch.rows, rows, tables.bucket_ranks)
            _add_rows(tables.weights, tables.word_count, rows, scratch, sums[document])
            features += rows
        counts[document] = features


@helper
def _split(data: Bytes, start: int, stop: int, starts: UInt32s, ends: UInt32s) -> tuple[int, bool]:
    """Find the bounds of the tokens, counted from `start`.

    Returns the number of tokens, and whether one may be `</s>` or begin with `__label__`.
    """
    started = 0
    ended = 0
    markers = 0
    before = 1  # whether the byte before this vector is a separator
    for at in range(start, stop, WIDTH):
        prefetch(data, at + AHEAD)
        separators = _separators(data, at)
        changes = (separators ^ (separators << 1 | before)) & first_bits(min(stop - at, WIDTH))
        markers |= changes & _first_of_marker(data, at) & _second_of_marker(data, at + 1)
        started = append_positions(changes & ~separators, at - start, starts, started)
        ended = append_positions(changes & separators, at - start, ends, ended)
        before = separators >> WIDTH - 1 & 1
    put(ends, ended, stop - start)
    return started, markers != 0


@helper
def _hash_tokens(
    data: Bytes, start: int, tokens: int, tables: FeatureTables, scratch: FeatureScratch
) -> None:
    """Fill `keys` and `hashes`, for the tokens and then for an end of line."""
    starts = scratch.starts
    ends = scratch.ends
    keys = scratch.keys
    hashes = scratch.hashes
    tails = scratch.tails
    for t in range(tokens):
        key, state, low, high = _read_token(data, start + get(starts, t), start + get(ends, t))
        prefetch(tables.slots, _first_slot(tables.slots, key))
        put(keys, t, key)
        put(hashes, t, state)
        put(tails, 2 * t, low)
        put(tails, 2 * t + 1, high)
    put(keys, tokens, _end_key())
    put(hashes, tokens, FNV_START)
    put(tails, 2 * tokens, _END_BYTES)
    put(tails, 2 * tokens + 1, 0)
    if tables.word_ngrams > 1:
        for first in range(0, tokens + 1, LANES):
            hash_tails(tails, hashes, first)


@helper
def _read_token(data: Bytes, at: int, stop: int) -> tuple[int, int, int, int]:
    """Return a token's key, fastText's hash up to its last 1 to 16 bytes, and those bytes as two words."""
    key = _KEY_START
    state = FNV_START
    while stop - at > 16:
        key = fold_multiply(load8(data, at) ^ _KEY_STIR, load8(data, at + 8) ^ key)
        for k in range(16):
            state = multiply(state ^ (get(data, at + k) ^ 0x80) - 0x80, FNV_PRIME)
        at += 16
    low = load8(data, at) & get(_KEEP_BYTES, 2 * (stop - at))
    high = load8(data, at + 8) & get(_KEEP_BYTES, 2 * (stop - at) + 1)
    return fold_multiply(low ^ _KEY_STIR, high ^ key), state, low, high


@helper
def _end_key() -> int:
    return fold_multiply(_END_BYTES ^ _KEY_STIR, _KEY_START)


@helper
def _look_up(tokens: int, slots: Integers, scratch: FeatureScratch) -> int:
    """Fill `entries`, and return the highest."""
    highest = -1
    for t in range(tokens):
        entry = _entry(slots, get(scratch.keys, t))
        put(scratch.entries, t, entry)
        highest = max(highest, entry)
    return highest


@helper
def _drop_labels(data: Bytes, start: int, tokens: int, tables: FeatureTables, scratch: FeatureScratch) -> int:
    """Keep the tokens that are no labels, up to the first end of line. Returns how many there are."""
    starts = scratch.starts
    ends = scratch.ends
    hashes = scratch.hashes
    entries = scratch.entries
    kept = 0
    for t in range(tokens):
        entry = _signed(get(entries, t))
        put(entries, kept, entry)
        put(hashes, kept, get(hashes, t))
        if get(scratch.keys, t) == _end_key():
            break
        first = get(starts, t)
        last = get(ends, t)
        put(starts, kept, first)
        put(ends, kept, last)
        if entry >= 0:
            kept += entry < tables.word_count
        else:
            kept += not (tables.skips_label_prefix and _has_label_prefix(data, start + first, last - first))
    return kept + 1


@helper
def _has_label_prefix(data: Bytes, at: int, size: int) -> bool:
    return load8(data, at) == _PREFIX_HEAD and size > 8 and get(data, at + 8) == _PREFIX_LAST


@helper
def _entry(slots: Integers, key: int) -> int:
    """Return the index in the dictionary of the token that has `key`, or -1."""
    first = _first_slot(slots, key)
    tag = _tag(key)
    nearest = get(slots, first) ^ tag
    for k in range(1, SLOT_GROUP):
        nearest = min(nearest, get(slots, first + k) ^ tag)
    if min(nearest >> _ENTRY_BITS, get(slots, first + SLOT_GROUP - 1)):  # a full group, without the token
        nearest = get(slots, _find(slots, key)) ^ tag
    is_found = (nearest >> _ENTRY_BITS) - 1 >> 63  # all bits, or none
    return (nearest & is_found) - 1


@helper
def _find(slots: Integers, key: int) -> int:
    """Return the slot of `key`, or else the empty slot that it would take."""
    slot = _first_slot(slots, key)
    while get(slots, slot) and get(slots, slot) ^ _tag(key) > MAX_ENTRIES:
        slot += 1
        if slot == len(slots):
            slot = 0
    return slot


@helper
def _first_slot(slots: Integers, key: int) -> int:
    return multiply_high(key, len(slots)) & -SLOT_GROUP


@helper
def _tag(key: int) -> int:
    """Return the part of a slot that comes from the key. It is above zero."""
    return (key & (1 << 37) - 1 | 1 << 37) << _ENTRY_BITS


@helper
def _keep_below(values: UInt32s, count: int, limit: int, out: UInt32s) -> int:
    """Copy those of the first `count` values that are below `limit` to `out`, and return how many."""
    kept = 0
    for at in range(0, count, LANES):
        chosen = below(values, at, limit) & first_bits(min(count - at, LANES))
        kept = append_words(values, at, chosen, out, kept)
    return kept


@helper
def _spell(data: Bytes, start: int, tokens: int, word_count: int, scratch: FeatureScratch) -> tuple[int, int]:
    """Write the unknown tokens' characters, each token as `<token>` and with a zero on either side.

    A character is its bytes as one number. Returns the number of items, and the length of the longest token.
    """
    unknown = 0
    for at in range(0, tokens, LANES):
        chosen = ~below(scratch.entries, at, word_count) & first_bits(min(tokens - at, LANES))
        unknown = append_positions(chosen, at, scratch.rows, unknown)
    characters = scratch.characters
    put(characters, 0, 0)
    last = 0
    longest = 0
    for k in range(unknown):
        t = get(scratch.rows, k)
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
    for first in range(0, count, LANES):
        hash_characters(characters, length - 1, states, first)
    for k in range(count):
        put(is_open, k, get(is_open, k) & (get(characters, k + length - 1) != 0))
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
    reciprocal = divide(-1, buckets)
    count = tokens - length + 1
    for t in range(count):
        chain = add(multiply(get(chains, t), CHAIN), _signed(get(hashes, t + length - 1)))
        put(chains, t, chain)
        bucket = add(chain, multiply(multiply_high(chain, reciprocal), -buckets))
        put(rows, t, min(bucket, bucket - buckets & _LOW_32))  # the quotient may be too low by one
    return count


@helper
def _signed(value: int) -> int:
    return (value ^ 0x80000000) - 0x80000000


@helper
def _keep_unpruned(rows: UInt32s, count: int, bucket_ranks: Integers) -> int:
    """Replace the buckets in `rows` with the ranks of those that are not pruned. Returns how many."""
    kept = 0
    for k in range(count):
        bucket = get(rows, k)
        put(rows, kept, bucket)
        kept += get(bucket_ranks, bucket >> 5) >> (bucket & 31) & 1
    for k in range(kept):
        bucket = get(rows, k)
        ranks = get(bucket_ranks, bucket >> 5)
        put(rows, k, (ranks >> 32) + count_bits(ranks & (1 << (bucket & 31)) - 1))
    return kept


@helper
def _add_rows(
    weights: NDArray[np.float32], first_row: int, count: int, scratch: FeatureScratch, sums: Floats
) -> None:
    """Add to `sums` the first `count` of `rows`, which are counted from `first_row`."""
    rows = scratch.rows
    partial = scratch.partial_sums
    columns = len(sums)
    base = first_row * columns
    for first in range(0, count, _ROWS_AT_ONCE):
        stop = min(first + _ROWS_AT_ONCE, count)
        if columns >= 8:
            for column in range(0, columns, 8):
                column = min(column, columns - 8)  # the last vector overlaps the one before it
                sum_8_columns(weights, base + column, columns, rows, first, stop, partial, column)
        elif columns >= 4:
            for column in range(0, columns, 4):
                column = min(column, columns - 4)
                sum_4_columns(weights, base + column, columns, rows, first, stop, partial, column)
        else:
            for column in range(columns):
                sum_1_column(weights, base + column, columns, rows, first, stop, partial, column)
        for column in range(columns):
            sums[column] += partial[column]
