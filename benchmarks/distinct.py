"""Pools of any size, made from a small corpus, in which no row is a near-copy of another.

Each copy of the corpus replaces every word by another of the same length, case and script, and of about the
same frequency. The commonest words stay. So a copy has the corpus's row lengths, word statistics and repeats
within a row, and compresses as well, but shares few runs of words with any other copy.
"""

import json
import random
import re
from array import array
from collections import defaultdict
from functools import partial
from itertools import count

import numpy as np
import pyarrow as pa

# From U+0800 on, where the scripts without spaces are, each letter counts as a word.
WORD = re.compile(r"([^\W_\u0800-\U0010ffff]+|[^\W_])")
KEPT_WORDS = 100
GROUP_WORDS = 64  # the words that stand in for each other
RUN_WORDS = 5
MOST_SHARED = 0.4  # of a row's runs
BLOCK_PIECES = 1 << 20
MIXED_ROWS = 16


class DistinctRows:
    """An endless supply of JSON Lines, from `lines` of JSON with a `text` field.

    Lines that are near-copies already, or that have too few words to replace, are left out. With `escaped`,
    characters outside ASCII are written as \\u escapes.
    """

    def __init__(self, lines, escaped=False):
        pieces, numbers, row_lengths = split_into_pieces(lines)
        encoded = [encode(piece, escaped) for piece in pieces]
        words = [k for k, piece in enumerate(pieces) if isinstance(piece, str) and WORD.fullmatch(piece)]
        frequencies = np.bincount(numbers, minlength=len(pieces)).tolist()
        words.sort(key=frequencies.__getitem__, reverse=True)
        self._groups = similar_words(words[KEPT_WORDS:], pieces, encoded)
        self._pieces = pa.array(encoded, pa.large_binary())

        word_numbers = caseless_numbers(words, pieces)
        is_replaced = np.zeros(len(pieces), bool)
        for group in self._groups:
            is_replaced[group] = True
        kept = distinct_rows(word_numbers[numbers], is_replaced[numbers], row_lengths)
        if not kept.any():
            raise ValueError("the corpus has too few words to make distinct rows of")
        row_ends = np.cumsum(row_lengths[kept])
        self._row_ends = row_ends
        ends_block = np.diff(row_ends // BLOCK_PIECES, append=-1) != 0
        self._blocks = np.split(numbers[np.repeat(kept, row_lengths)], row_ends[ends_block][:-1])

    def copy(self, number):
        """Yield one copy of the rows, as blocks of whole lines. Copy 0 has the corpus's own words."""
        replacements = self._replacements(number)
        for block in self._blocks:
            yield self._spelled(replacements[block])

    def mixed(self, size):
        """Return a few rows at a time of enough copies for `size` bytes, in a random order.

        The copies differ as dialects do, so a pool that has them one after another is a sorted one. Each item
        is a function that gives its lines.
        """
        copies = size // sum(map(len, self.copy(0))) + 2
        all_replacements = [self._replacements(number) for number in range(copies)]
        groups = np.split(np.concatenate(self._blocks), self._row_ends[MIXED_ROWS - 1 : -1 : MIXED_ROWS])

        def lines_of(replacements, group):
            return self._spelled(replacements[group])

        items = [
            partial(lines_of, replacements, group) for replacements in all_replacements for group in groups
        ]
        random.Random(0).shuffle(items)
        return items

    def _replacements(self, number):
        """Return the number of the piece that stands for each piece in one copy."""
        cycle, step = divmod(number, GROUP_WORDS)
        shifts = np.full(len(self._groups), step)
        if cycle:
            shifts += np.random.default_rng(cycle).integers(0, GROUP_WORDS, len(shifts))
        replacements = np.arange(len(self._pieces), dtype=np.int32)
        for group, shift in zip(self._groups, shifts.tolist(), strict=True):
            replacements[group] = np.roll(group, shift)
        return replacements

    def _spelled(self, numbers):
        _, offsets, data = self._pieces.take(numbers).buffers()
        return data[: np.frombuffer(offsets, np.int64)[len(numbers)]].to_pybytes()

    def blocks(self):
        """Yield blocks of whole lines without end."""
        for number in count():
            yield from self.copy(number)

    def lines(self):
        """Yield lines without end, from copy 0 on."""
        for block in self.blocks():
            yield from block.splitlines(keepends=True)


def write_blocks(path, blocks, size, level=None):
    """Write lines from `blocks` until they make `size` bytes. They are compressed as the suffix says."""
    from xopen import xopen

    with xopen(path, "wb", compresslevel=level, threads=0) as file:
        for block in blocks:
            if len(block) >= size:
                file.write(block[: block.index(b"\n", max(size - 1, 0)) + 1])
                return
            file.write(block)
            size -= len(block)


def short_lines(lines, words):
    """Return the text of `lines` cut into lines of JSON of so many words, and at most 200 characters."""
    all_words = [word for line in lines for word in json.loads(line)["text"].split()]
    texts = (" ".join(all_words[at : at + words]) for at in range(0, len(all_words), words))
    return [json.dumps({"text": text[:200]}).encode() for text in texts]


def split_into_pieces(lines):
    """Return the distinct pieces of all lines, each piece's number in turn, and how many each line has.

    A piece is a word or what lies between two, as a string, or the JSON around the text, as bytes.
    """
    number_of = defaultdict(count().__next__)
    numbers = array("i")
    row_lengths = []
    for line in lines:
        record = json.loads(line)
        text = record.pop("text")
        others = ", " + json.dumps(record)[1:] if record else "}"
        pieces = [b'{"text": "', *WORD.split(text), f'"{others}\n'.encode()]
        numbers.extend(map(number_of.__getitem__, pieces))
        row_lengths.append(len(pieces))
    return list(number_of), np.frombuffer(numbers, np.int32), np.array(row_lengths)


def encode(piece, escaped):
    """Return a piece as it stands in a line of JSON."""
    if isinstance(piece, bytes):
        return piece
    return json.dumps(piece, ensure_ascii=escaped)[1:-1].encode(errors="backslashreplace")


def similar_words(words, pieces, encoded):
    """Return groups of the numbers of words that look alike and are close in `words`, which is by rank."""
    by_look = defaultdict(list)
    for number in words:
        word = pieces[number]
        script = ord(max(word)) >> 7 if max(word) < "\u3400" else "CJK"
        by_look[len(encoded[number]), script, word.isdigit(), word.islower(), word.isupper()].append(number)
    groups = []
    for alike in by_look.values():
        if len(alike) >= GROUP_WORDS:
            groups += np.array_split(np.array(alike), len(alike) // GROUP_WORDS)
    return groups


def caseless_numbers(words, pieces):
    """Return a number for each piece: the same for words that differ only in case, and 0 for no word."""
    number_of = defaultdict(count(1).__next__)
    numbers = np.zeros(len(pieces), np.int32)
    numbers[words] = [number_of[pieces[word].casefold()] for word in words]
    return numbers


def distinct_rows(word_numbers, is_replaced, row_lengths):
    """Return which rows to keep, given the caseless number of each piece and whether copies replace it.

    A row goes if too many of its runs of words are in a longer row, or would be the same in every copy.
    """
    is_word = word_numbers > 0
    words = word_numbers[is_word].astype(np.uint64)
    is_replaced = is_replaced[is_word]
    rows = np.repeat(np.arange(len(row_lengths), dtype=np.int32), row_lengths)[is_word]

    runs = max(len(words) - RUN_WORDS + 1, 0)
    hashes = np.zeros(runs, np.uint64)
    changes = np.zeros(runs, bool)
    for k in range(RUN_WORDS):
        hashes = (hashes + words[k : k + runs]) * np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(29)
        changes |= is_replaced[k : k + runs]
    in_one_row = rows[:runs] == rows[RUN_WORDS - 1 :]
    rows = rows[:runs][in_one_row]
    hashes = hashes[in_one_row]
    changes = changes[in_one_row]

    # Among equal runs the longest row comes first. A run counts once in each row.
    order = np.lexsort((-row_lengths[rows], hashes))
    rows = rows[order]
    is_first = np.diff(hashes[order], prepend=np.uint64(0)) != 0
    counts = is_first | (np.diff(rows, prepend=-1) != 0)
    all_runs = np.bincount(rows[counts], minlength=len(row_lengths))
    own_runs = np.bincount(rows[is_first & changes[order]], minlength=len(row_lengths))
    return own_runs > (1 - MOST_SHARED) * all_runs
