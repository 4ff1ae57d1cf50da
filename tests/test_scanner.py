"""The scanner, held to `json.loads`."""

import itertools
import json
import re

import pytest
from fuzzing import check, fuzz
from hypothesis import given
from hypothesis import strategies as st


@pytest.fixture
def no_parser(monkeypatch):
    monkeypatch.setattr(
        "dsir.io.json_lines.text_of", lambda line, **_: pytest.fail(f"the scanner gave up on {line!r}")
    )


KEYS = st.sampled_from(["text", "meta", "content", "tex", "texts", "", "é", 'a"b'])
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


MESSAGES = st.builds(
    lambda key, text, more, first: {key: text} | more if first else more | {key: text},
    st.sampled_from(["content", "value", "text"]),
    TEXT,
    st.dictionaries(st.sampled_from(["role", "from", "contents"]), st.none() | st.integers() | TEXT),
    st.booleans(),
)


@given(st.lists(TEXT | MESSAGES, min_size=1, max_size=5), STYLES)
def test_paragraphs_and_plain_messages_never_need_the_parser(no_parser, items, style):
    check([json.dumps({"text": items, "id": [1]}, **style).encode()])


@pytest.mark.parametrize("field", ["text", "meta.text"])
def test_mutated_lines_are_read_or_refused_as_python_would(field):
    read, refused = fuzz(field, 30_000, seed=0)
    assert min(read, refused) > 2_000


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
        *(b'{"n":' + b"[" * depth + b"]" * depth + b',"text":"a"}' for depth in (61, 62, 63, 64, 499, 500)),
        b"[" * 200_000,
        b'{"text":' + b"[" * 499 + b'"a"' + b"]" * 499 + b"}",
        b'{"text":[{"content":"a","content":"b"},{"text":"c","value":"d"},{"role":"e"}]}',
        b'{"text":[{"content":null,"tool_calls":[{}]},null,"",{"content":[{"type":"image"},{"text":"a"}]}]}',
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


def test_utf8_is_checked_at_every_position_in_a_vector():
    edges = b"\x20\x80\x8f\x90\x9f\xa0\xbf\xc2"
    tails = [
        bytes([second]) + rest for second in edges for rest in (b"", b"\x80", b"\xbf\xbf", b"\x80\x80\x80")
    ]
    for position in (0, 51, 52, 53, 54, 55, 118):
        check(
            [
                b'{"text":"%s%c%s"}' % (b"a" * position, lead, tail)
                for lead in range(128, 256)
                for tail in tails
            ]
        )


def test_every_code_point_is_unescaped(no_parser):
    text = "".join(chr(point) for point in range(0x110000) if not 0xD800 <= point < 0xE000)
    escaped = json.dumps({"text": text})
    upper = re.sub(
        r"(?<=\\u)[0-9a-f]{4}", lambda digits: digits[0].upper(), json.dumps({"text": text[:9000]})
    )
    check([escaped.encode(), upper.encode(), json.dumps({"text": text}, ensure_ascii=False).encode()])


def test_escapes_at_every_position_in_a_vector(no_parser):
    endings = [
        "\n",
        '"',
        "\t/\r",
        "\b",
        "é",
        "😀\n",
        *("\\" * run + after for run in (1, 2, 33) for after in 'n"u'),
    ]
    texts = [
        "n" * position + ending + rest
        for position in range(130)
        for ending in endings
        for rest in ("", "t\\")
    ]
    check([json.dumps({"text": text, "next": text}).encode() for text in texts])


def test_a_block_may_be_all_shortest_rows():
    check([b'{"a":""}'] * 1000, "a")
    check([b'""'] * 1000)
