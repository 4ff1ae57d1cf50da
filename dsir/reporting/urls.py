"""Finding a record's URL in the fields where web corpora keep it, and the URL's host."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

import orjson

from dsir.batch import Batch
from dsir.errors import DsirError
from dsir.io.records import without_surrogates
from dsir.io.rows import Records
from dsir.io.tables import OptionalField, TableRecords

# `url` is that of FineWeb, DCLM, C4, RedPajama-V2 and WET files. Some of Dolma has it only as its `id`.
_KEYS = ("url", "URL", "WARC-Target-URI", "warc-target-uri")
_CONTAINERS = ("metadata", "meta", "warc_headers")  # objects with one of the keys, or such objects as strings
_LAST_RESORT = "id"
URL_FIELDS = tuple(map(OptionalField, (*_KEYS, *_CONTAINERS, _LAST_RESORT)))

_MAX_URL_CHARS = 300
_SCHEMES = ("http://", "https://")
_HOST = re.compile(r"https?://(?:[^/?#]*@)?(\[[^\]]*\]|[^/?#:\s]*)")
# RedPajama stores `meta` as a string: of JSON in some subsets, and of a Python dict in others.
_URL_IN_STRING = re.compile(r"""["']url["']: ?(["'])(https?://.*?)\1""")


def urls_of(records: Records) -> Batch:
    """Return each record's URL, cut to a bounded length. It is empty for a record that has none."""
    if isinstance(records, TableRecords):
        names = [name for name in URL_FIELDS if name in records.batch.schema.names]
        if names:
            with suppress(DsirError, KeyError):  # a value that JSON cannot hold, or two columns of one name
                return _urls_in_lines(replace(records, batch=records.batch.select(names)).lines())
        return Batch.of([""] * len(records))
    return _urls_in_lines(records.lines())


def host_of(url: str) -> str:
    """Return a URL's host in lower case, without `www.`, a user or a port. It is empty for an empty URL."""
    match = _HOST.match(url)
    return match[1].lower().removeprefix("www.") if match else ""


def _urls_in_lines(lines: Batch) -> Batch:
    data = bytes(lines.joined)
    bounds = (lines.offsets - lines.offsets[0]).tolist()
    urls = [""] * len(lines)
    for row in range(len(lines)):
        start = bounds[row]
        stop = bounds[row + 1]
        if data.find(b'"http', start, stop) >= 0 or data.find(b"'http", start, stop) >= 0:
            urls[row] = without_surrogates(_url_in(_parsed(data[start:stop]))[:_MAX_URL_CHARS])
    return Batch.of(urls)


def _parsed(line: bytes) -> Any:
    try:
        return orjson.loads(line)
    except orjson.JSONDecodeError:  # Python's parser also takes NaN and lone surrogates
        with suppress(ValueError, RecursionError):
            return json.loads(line)
    return None


def _url_in(record: Any) -> str:
    if not isinstance(record, dict):
        return ""
    for place in (record, *map(record.get, _CONTAINERS)):
        if isinstance(place, dict):
            for key in _KEYS:
                if _is_url(place.get(key)):
                    return str(place[key])
        elif isinstance(place, str) and (match := _URL_IN_STRING.search(place)):
            return match[2]
    return str(record[_LAST_RESORT]) if _is_url(record.get(_LAST_RESORT)) else ""


def _is_url(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(_SCHEMES)
