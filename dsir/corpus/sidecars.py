"""Telling data from what lies beside it in a folder. A file that is named outright is always data."""

import json
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from dsir.corpus.files import COMPRESSIONS, FORMATS, format_suffix
from dsir.corpus.hub import USUAL_SPLIT
from dsir.errors import DsirError

# With dsir's own among these, one selection can be the next one's pool.
_METADATA = re.compile(
    r"(manifest|report|run|weights|dataset_infos?|dataset_dict)\.json"
    r"|_success|_(common_)?metadata|~\$.*"  # Spark's marks, and Excel's locks
    r"|.*\.(signals\.json\.gz|(minhash|duplicates)\.parquet)"  # RedPajama's
)
_PAPERWORK = re.compile(
    r"(readme|licen[cs]e|copying|notice|changelog|citation|(md5|sha\d+|check)sums?)([._-]\w+)?(\.md|\.txt)?"
)
# A folder, and the name beside it which shows that it describes data.
_ATTACHED = {"attributes": "documents", "index": "run.json", "scores": "run.json"}
_NEVER_DATA = ("__MACOSX", "_temporary", "_delta_log")


def entries_in(folder: str) -> tuple[list[str], list[str]]:
    """The names in a folder that may be data or hold it, in order; and the others."""
    names = sorted(os.listdir(folder))
    wanted = saved_files(folder)
    if wanted is None and USUAL_SPLIT in (saved_splits(folder) or ()):
        wanted = [USUAL_SPLIT]
    if wanted is None:
        aside = {*_NEVER_DATA, *(name for name, sign in _ATTACHED.items() if sign in names)}
        wanted = [name for name in names if not name.startswith(".") and name not in aside]
    return wanted, sorted(set(names).difference(wanted))


def saved_splits(folder: str) -> list[str] | None:
    """Of a DatasetDict from `save_to_disk`."""
    return _listed(Path(folder, "dataset_dict.json"), lambda state: list(state["splits"]))


def saved_files(folder: str) -> list[str] | None:
    """Of a Dataset from `save_to_disk`, beside which `map` and `filter` leave Arrow files of their own."""
    if not os.path.exists(os.path.join(folder, "dataset_info.json")):
        return None
    return _listed(
        Path(folder, "state.json"), lambda state: [its["filename"] for its in state["_data_files"]]
    )


def data_among(paths: Sequence[str], lacks_text: Callable[[str], bool]) -> list[str]:
    """`lacks_text` looks into a file that could be a note or a table of figures."""
    paths = [path for path in paths if not _is(_METADATA, path) and not _is(_PAPERWORK, path)]
    kinds = {path: _kind(path) for path in paths}
    if len(set(kinds.values()) - {None}) > 1:
        kinds |= {path: None for path in paths if _may_be_notes(path, kinds[path]) and lacks_text(path)}
    shards = [path for path in paths if kinds[path] not in (None, "text")]
    # `part-00000` may well be JSON Lines.
    shards = shards or [path for path in paths if _numbered(path) and not _names_format(path)]
    beside = set().union(*map(_above, set(map(os.path.dirname, shards))))
    found = {*shards, *(p for p in paths if kinds[p] == "text" and os.path.dirname(p) not in beside)}
    return [path for path in paths if path in found] or paths


def _is(pattern: re.Pattern[str], path: str) -> bool:
    return pattern.fullmatch(os.path.basename(path).lower()) is not None


def _kind(path: str) -> str | None:
    # 00.zst and part.07.gz name no format, unlike old.tar.gz.
    if os.path.splitext(path)[1].lower() in COMPRESSIONS and not _names_format(path):
        return "jsonl"
    kind = FORMATS.get(format_suffix(path))
    return "jsonl" if kind == "json" and not path.lower().endswith(".json") else kind


def _names_format(path: str) -> bool:
    return any(map(str.isalpha, format_suffix(path)[:2]))


def _numbered(path: str) -> bool:
    return any(map(str.isdigit, os.path.basename(path)))


def _may_be_notes(path: str, kind: str | None) -> bool:
    """A numbered file is one of a series: without text it is broken, which must not go unsaid."""
    return kind in ("json", "csv", "tsv") and not _numbered(path)


def _above(folder: str) -> list[str]:
    parent = os.path.dirname(folder)
    return [folder, *(_above(parent) if parent != folder else ())]


def _listed(path: Path, read: Callable[[Any], list[str]]) -> list[str] | None:
    try:
        return read(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError):
        raise DsirError(
            f"{path} is not as `save_to_disk` writes it. Save or copy the dataset again."
        ) from None
