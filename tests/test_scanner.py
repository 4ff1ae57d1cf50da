"""The scanner, held to `json.loads`."""

import itertools
import json
import random
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsir.batch import PAD
from dsir.corpus import reader
from dsir.corpus.reader import Reader

BLANK, BAD = object(), object()


def expected(line, field):
    try:
        decoded = line.decode("utf-8-sig")
        if not decoded.strip(" \t\r"):
            return BLANK
        value = json.loads(decoded)
        for key in field.split("."):
            value = value[key]
    except (ValueError, KeyError, TypeError, RecursionError):
        return BAD
    return re.sub("[\ud800-\udfff]", "\ufffd", value or "") if isinstance(value, str | None) else BAD


def check(lines, field="text", filler=b'"'):
    data = b"".join(line + b"\n" for line in lines)
    block = np.frombuffer(bytearray(data + filler * PAD), np.uint8)
    rows = Reader(field).parse(block, len(data), 0, lambda *_: None)
    outcomes = [expected(line, field) for line in lines]
    good = [(line, text) for line, text in zip(lines, outcomes, strict=True) if isinstance(text, str)]
    texts = [bytes(rows.batch.data[a:b]).decode() for a, b in itertools.pairwise(rows.batch.offsets)]
    assert [line for line, _ in rows.skipped] == [k for k, outcome in enumerate(outcomes) if outcome is BAD]
    assert texts == [text for _, text in good]
    found = [data[start : start + size] for start, size in zip(rows.starts, rows.sizes, strict=True)]
    assert found == [line.removeprefix(b"\xef\xbb\xbf") + b"\n" for line, _ in good]
    assert rows.lines == len(lines)


@pytest.fixture
def no_parser(monkeypatch):
    monkeypatch.setattr(reader, "text_of", lambda line, *_: pytest.fail(f"the scanner gave up on {line!r}"))


KEYS = st.sampled_from(["text", "meta", "tex", "texts", "", "é", 'a"b'])
TEXT = st.text(max_size=150) | st.text('ab "\\/\b\f\n\r\t\x00\x7fé雨😀', max_size=150)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)
STYLES = st.fixed_dictionaries(
    {
        "ensure_ascii": st.booleans(),
        "separators": st.sampled_from([(",", ":"), (", ", ": "), (" \t,\r", "\t: ")]),
    }
)


@given(st.dictionaries(KEYS, VALUES, max_size=4), TEXT, STYLES, st.booleans())
def test_ordinary_rows_never_need_the_parser(no_parser, record, text, style, ordered):
    check([json.dumps(record | {"text": text}, sort_keys=ordered, **style).encode()])
    check([json.dumps(record | {"meta": {"id": record, "text": text}}, **style).encode()], "meta.text")


@given(st.lists(VALUES, max_size=5), STYLES, st.sampled_from(["text", "meta.text", "é", "text.text.text"]))
def test_any_json_value_is_read_or_refused_as_python_would(values, style, field):
    check([json.dumps(value, **style).encode() for value in values], field)


PIECES = [
    *(
        bytes([byte])
        for byte in b'{}[]",:\\ \t\r\x00\x1f\x7f0159-+.eEun/\x80\xbf\xc0\xc2\xe0\xed\xf0\xf4\xf5\xff'
    ),
    *rb'"text" "text": "meta": "t\u0065xt": \ud83d \ude00 \u00e9 \uD7FF \u12 null true false NaN'.split(),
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
]


@pytest.mark.parametrize("field", ["text", "meta.text"])
def test_mutated_lines_are_read_or_refused_as_python_would(field):
    rng = random.Random(field)

    def mutant():
        line = rng.choice(ORIGINALS)
        for _ in range(rng.choice([1, 1, 2, 3])):
            at = rng.randrange(len(line) + 1)
            line = line[:at] + rng.choice([b"", *PIECES]) + line[at + rng.choice([0, 0, 1, 1, 4, 200]) :]
        return line

    for _ in range(300):
        check([mutant() for _ in range(100)], field, bytes([rng.choice(b'"\\0}\xf0')]))


@pytest.mark.parametrize(
    "line",
    [
        b'{"text":"a","text":"b"}',
        b'{"text":"a","text":1}',
        b'{"text":1,"text":"b"}',
        b'{"text":null,"text":"b"}',
        rb'{"text":"\ud800 \udc00\ud800 \ud800\u0041"}',
        b'{"text":"a"}{"text":"b"}',
        b'{"text":"a",}',
        b'{"text":"a","n":[1,]}',
        b'{"text":"a","n":[1}}',
        b'{"text":"a","n":' + b"1" * 700 + b"}",
        b'{"text":"a","n":' + b"1" * 5000 + b"}",
        *(b'{"n":' + b"[" * depth + b"]" * depth + b',"text":"a"}' for depth in (61, 62, 63, 64, 200)),
        b"[" * 200_000,
        b'\xef\xbb\xbf{"text":"a"}\r',
        b'\xef\xbb\xbf\xef\xbb\xbf{"text":"a"}',
        b' \xef\xbb\xbf{"text":"a"}',
        b"\xef\xbb\xbf \t\r",
        b"\x0c",
    ],
    ids=lambda line: repr(line[:32]),
)
def test_corner_cases(line):
    check([line, b'{"text":"next"}', line])


def test_every_short_number_is_judged_as_python_would():
    numbers = [bytes(chars) for size in range(6) for chars in itertools.product(b"01-+.e", repeat=size)]
    numbers += [b"1E5", b"-Infinity", b"-NaN", b"-null", b"+Infinity", b"nul", b"truee", b"Infinit"]
    check([b'{"text":"a","n":%s}' % number for number in numbers])


def test_utf8_is_checked_at_every_place_in_a_vector():
    edges = b"\x20\x80\x8f\x90\x9f\xa0\xbf\xc2"
    tails = [
        bytes([second]) + rest for second in edges for rest in (b"", b"\x80", b"\xbf\xbf", b"\x80\x80\x80")
    ]
    for place in (0, 51, 52, 53, 54, 55, 118):
        check(
            [b'{"text":"%s%c%s"}' % (b"a" * place, lead, tail) for lead in range(128, 256) for tail in tails]
        )


def test_every_code_point_is_unescaped(no_parser):
    text = "".join(chr(point) for point in range(0x110000) if not 0xD800 <= point < 0xE000)
    escaped = json.dumps({"text": text})
    upper = re.sub(
        r"(?<=\\u)[0-9a-f]{4}", lambda digits: digits[0].upper(), json.dumps({"text": text[:9000]})
    )
    check([escaped.encode(), upper.encode(), json.dumps({"text": text}, ensure_ascii=False).encode()])


def test_a_block_may_be_all_shortest_rows():
    check([b'{"a":""}'] * 1000, "a")
