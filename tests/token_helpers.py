"""Small tokenizers, the ids that `tokenizers` itself gives, and plain readers of the trainers' files."""

import csv
import gzip
import json
import struct
from collections import Counter
from functools import cache
from itertools import pairwise

import numpy as np
from helpers import POOL, texts_in, write

END = "<|endoftext|>"
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
# How GPT-2 spells each byte.
ALPHABET = [*map(chr, _PRINTABLE), *(chr(256 + k) for k in range(256 - len(_PRINTABLE)))]


def added_token(content, number, special=True):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {"id": number, "content": content, "special": special, **flags}


def byte_pair_definition(size=0, more_merges=()):
    """Bytes, and the commonest starts of the sample's words. With a `size`, unused tokens come first."""
    words = Counter(word for text in texts_in(POOL)[::20] for word in text.split() if word.isascii())
    merges = {}
    for word, _ in words.most_common(120):
        for k, letter in enumerate(word[:5]):
            merges[f"Ġ{word[:k]}", letter] = None
    merges |= dict.fromkeys(more_merges)
    tokens = [*ALPHABET, *map("".join, merges), END]
    tokens[:0] = [f"unused{k}" for k in range(size - len(tokens))]
    return {
        "version": "1.0",
        "added_tokens": [added_token(END, len(tokens) - 1)],
        "pre_tokenizer": BYTE_LEVEL,
        "decoder": BYTE_LEVEL,
        "model": {
            "type": "BPE",
            "vocab": {token: k for k, token in enumerate(tokens)},
            "merges": [" ".join(merge) for merge in merges],
        },
    }


def write_tokenizer(folder, definition, **config):
    if config:
        write(folder / "tokenizer_config.json", [config])
    return write(folder / "tokenizer.json", json.dumps(definition).encode())


@cache
def reference(path):
    """The tokenizer, and a function from a text to its ids, in which no text is a special token."""
    import tokenizers

    loaded = tokenizers.Tokenizer.from_file(str(path))
    if hasattr(loaded, "compile"):
        loaded = loaded.compile()
        options = {"encode_special_tokens": True, "truncation": None}
    else:
        loaded.encode_special_tokens = True
        loaded.no_truncation()
        options = {}
    return loaded, lambda text: loaded.encode(text, add_special_tokens=False, **options).ids


def count_tokens(path, texts):
    return sum(len(reference(path)[1](text)) for text in texts)


def documents_of(path, texts):
    """What a trainer should find for some texts."""
    loaded, encode = reference(path)
    return [[*encode(text), loaded.token_to_id(END)] for text in texts if text]


def read_megatron(path):
    index = path.with_suffix(".idx").read_bytes()
    magic, version, code, sequences, documents = struct.unpack_from("<9sQBQQ", index)
    assert (magic, version, documents) == (b"MMIDIDX\0\0", 1, sequences + 1)
    numbers = struct.unpack(f"<{sequences}i{sequences}q{documents}q", index[34:])
    assert numbers[2 * sequences :] == tuple(range(documents))
    data = path.read_bytes()
    places = zip(numbers[:sequences], numbers[sequences : 2 * sequences], strict=True)
    return [np.frombuffer(data, {8: "<u2", 4: "<i4"}[code], *place).tolist() for place in places]


def read_nanotron(path):
    first_line, count = path.with_suffix(".ds.metadata").read_text().splitlines()
    ids = np.fromfile(path, f"<u{first_line.split('|')[1]}").tolist()
    ends = np.fromfile(path.with_suffix(".ds.index"), "<u8").tolist()
    assert ends[-1] == len(ids) == int(count)
    return [ids[start:end] for start, end in pairwise([0, *ends])]


def read_npy(path):
    with gzip.open(path.with_suffix(".csv.gz"), "rt") as file:
        bounds = [(int(start), int(end)) for start, end in csv.reader(file)]
    ids = np.fromfile(path, f"<u{path.stat().st_size // bounds[-1][1]}").tolist()
    return [ids[start:end] for start, end in bounds]


READERS = {".bin": read_megatron, ".ds": read_nanotron, ".npy": read_npy}


def documents_in(folder):
    """The ids of each document of a domain's folder, in any format."""
    paths = sorted(path for path in folder.iterdir() if path.suffix in READERS)
    return [document for path in paths for document in READERS[path.suffix](path)]
