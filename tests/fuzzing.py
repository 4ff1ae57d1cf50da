"""The reader of JSON Lines against `json.loads`, on mutated lines. For a long run:

python tests/fuzzing.py [LINES [SEED]]
"""

import itertools
import json
import random
import re
import sys

import numpy as np

from dsir.batch import PAD
from dsir.io.json_lines import parse
from dsir.io.records import Reader

BLANK = object()
BAD = object()
MISSING = object()
PIECES = [
    *(
        bytes([byte])
        for byte in b'{}[]",:\\ \t\r\x00\x1f\x7f0159-+.eEun/\x80\xbf\xc0\xc2\xe0\xed\xf0\xf4\xf5\xff'
    ),
    *rb'"text" "text": "meta": "content": "value" "t\u0065xt":'.split(),
    *rb"\ud83d \ude00 \u00e9 \uD7FF \u12 null true false NaN".split(),
    *(
        b"Infinity",
        b'{"text":"x"}',
        b',"text":null',
        b',"meta":{}',
        b"\xef\xbb\xbf",
        "雨".encode(),
        b"a" * 59,
    ),
]
ORIGINALS = [
    rb'{"id": -12.5e+3, "text": "caf\u00e9 \ud83d\ude00\n\"q\"\\",'
    b' "meta": {"text": "in", "l": [1, {"text": 0}, []]}}',
    '{"meta":{"a":{"text":"no"},"text":"é雨😀"},"text":"Привет, мир! 今天下雨。",'
    '"b":[true,false,null,NaN,0.1]}'.encode(),
    b'{"text":"","meta":{"text":null}}',
    rb'{"text": ["one", "", "t\u0077o\n"], "meta": {"text": ["a", "b"]}}',
    b'{"text":[{"role":"user","content":"why?"}, {"value": "so", "n": 1}],"meta":[{"text":"a"},{"b":0}]}',
]


def depth(value):
    deepest = 0
    waiting = [(value, 1)]
    while waiting:
        value, level = waiting.pop()
        if isinstance(value, dict | list):
            deepest = max(deepest, level)
            waiting += [(item, level + 1) for item in (value.values() if isinstance(value, dict) else value)]
    return deepest


def at_path(value, keys):
    if not keys:
        return value
    if not isinstance(value, dict) or keys[0] not in value:
        return MISSING
    value = value[keys[0]]
    if not (isinstance(value, list) and keys[1:]):
        return at_path(value, keys[1:])
    items = [at_path(item, keys[1:]) for item in value]
    return MISSING if items and all(i is MISSING for i in items) else [i for i in items if i is not MISSING]


def words(value, outermost=True):
    """Raises TypeError for what is no text."""
    if not isinstance(value, list):
        return None if value is None or value != value else "" + value
    parts = []
    keys = {"content", "value", "text"}
    if outermost and value and not any(not isinstance(item, dict) or item.keys() & keys for item in value):
        raise TypeError
    for item in value:
        if isinstance(item, dict) and item.keys() & {*keys, "type", "tool_calls"}:
            contents = [item.get(key) for key in ("content", "value", "text")]
            contents = [content for content in contents if content is not None and content == content]
            may_be_data = not outermost or item.keys() & {"role", "from"}
            item = contents[0] if contents else None
            item = words_or_json(item) if may_be_data else item
        parts.append(words(item, False))
    return "\n\n".join(part for part in parts if part is not None)


def words_or_json(content):
    parts = [content] if isinstance(content, dict) else content
    try:
        if parts and isinstance(parts, list):
            known = {"content", "value", "text", "type", "tool_calls"}
            parts = [part for part in parts if not isinstance(part, dict) or part.keys() & known]
            if not parts:
                raise TypeError
        return words(parts, False)
    except TypeError:
        return json.dumps(content, ensure_ascii=False)


def expected(line, field):
    try:
        decoded = line.decode("utf-8-sig")
        if not decoded.strip(" \t\r"):
            return BLANK
        value = json.loads(decoded)
        text = value if isinstance(value, str) else words(at_path(value, field.split(".")))
    except (ValueError, TypeError, RecursionError):
        return BAD
    return BAD if depth(value) > 500 else re.sub("[\ud800-\udfff]", "\ufffd", text or "")


def check(lines, field="text", filler=b'"'):
    """Hold `parse` to `json.loads` on these lines. Return how many were read, and how many refused."""
    data = b"".join(line + b"\n" for line in lines)
    rows = parse(Reader((field,), "skip"), np.frombuffer(bytearray(data + filler * PAD), np.uint8), len(data))
    outcomes = [expected(line, field) for line in lines]
    good = [(line, text) for line, text in zip(lines, outcomes, strict=True) if isinstance(text, str)]
    texts = [bytes(rows.batch.data[a:b]).decode() for a, b in itertools.pairwise(rows.batch.offsets)]
    assert [lines[bad.line] for bad in rows.bad] == [
        lines[k] for k, text in enumerate(outcomes) if text is BAD
    ]
    assert texts == [text for _, text in good]
    sliced = [data[start : start + size] for start, size in zip(rows.row_offsets, rows.sizes, strict=True)]
    assert sliced == [line.removeprefix(b"\xef\xbb\xbf") + b"\n" for line, _ in good]
    assert rows.lines == len(lines)
    return len(good), len(rows.bad)


def fuzz(field, lines, seed):
    rng = random.Random(f"{field} {seed}")

    def mutant():
        line = rng.choice(ORIGINALS)
        for _ in range(rng.choice([1, 1, 2, 3])):
            at = rng.randrange(len(line) + 1)
            line = line[:at] + rng.choice([b"", *PIECES]) + line[at + rng.choice([0, 0, 1, 1, 4, 200]) :]
        return line

    fillers = (bytes([rng.choice(b'"\\0}\xf0')]) for _ in range(lines // 100))
    return np.sum([check([mutant() for _ in range(100)], field, filler) for filler in fillers], axis=0)


if __name__ == "__main__":
    lines, seed = [*map(int, sys.argv[1:]), *(1_000_000, 1)[len(sys.argv) - 1 :]]
    read, refused = sum(fuzz(field, lines // 2, seed) for field in ("text", "meta.text"))
    print(f"{lines:,} lines: {read:,} read and {refused:,} refused, all as json.loads has them.")
