"""Array jobs: the parts of `dsir score`, and finding their scores again.

Each part is a run of its own in a folder of its own, so parts share no file and need no lock.
"""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from dsir.errors import DsirError, UsageError, check_format_version, some_of
from dsir.io.files import File
from dsir.io.sources import Source
from dsir.pipeline.score import Lender
from dsir.runtime.atomic import read_json
from dsir.runtime.ledger import JsonObject, Ledger
from dsir.runtime.output_folder import FORMAT_VERSION, MANIFEST, WORK, entries_of
from dsir.stores.url import AnyPath, to_path

log = logging.getLogger(__name__)

_FOLDER = re.compile(r"part-\d+-of-\d+")
_SAME = ("text_field", "on_error", "chunk", "quality_filter")  # besides the model, and --exclude


@dataclass(frozen=True)
class ArrayPart:
    number: int  # from 1
    count: int

    @classmethod
    def parse(cls, given: str) -> "ArrayPart":
        """Part 0 is part N, so a scheduler may count from either 0 or 1."""
        match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", str(given))
        number, count = map(int, match.groups()) if match else (0, 0)
        if not count or number > count:
            raise UsageError(f"--part must be I/N, such as 3/64, with I from 0 or 1 up to N, not {given}.")
        return cls(number or count, count)

    def __str__(self) -> str:
        return f"{self.number}/{self.count}"

    @property
    def folder(self) -> str:
        width = max(5, len(str(self.count)))
        return f"part-{self.number:0{width}d}-of-{self.count:0{width}d}"


def lenders_in(
    folders: Sequence[AnyPath], pool: Source, run: JsonObject, chunk: int | None
) -> dict[File, Lender]:
    """For each file of the pool that was scored as `run` would score it, the ledger that has its scores.

    `chunk` is the model's own.
    """
    names = some_of(list(map(str, folders)))
    model, parts, whole = run["inputs"]["model"], dict[int, set[int]](), False
    scored: dict[str, list[tuple[JsonObject, Lender]]] = {}
    differences: set[str] = set()
    for place, manifest in (found for folder in folders for found in _finished(folder)):
        settings, inputs = manifest["settings"], manifest["inputs"]
        models = inputs.get("models") or [inputs["model"]]
        if model["digest"] not in (its["digest"] for its in models):
            continue
        if "part" in settings:
            part = ArrayPart.parse(settings["part"])
            parts.setdefault(part.count, set()).add(part.number)
        whole = whole or "part" not in settings
        work = to_path(manifest["work_dir"]).absolute() if "work_dir" in manifest else place.absolute() / WORK
        if its := _differences({"chunk": chunk, **settings, "exclude": inputs.get("exclude")}, run):
            differences.update(its)
        elif inputs["pool"] and not entries_of(work):
            log.warning("%s is gone, and with it what `dsir select` needs of the scores in %s.", work, place)
        else:
            for identity in inputs["pool"]:
                lender = Lender(Ledger(work), settings.get("dedupe", False))
                scored.setdefault(identity["path"], []).append((identity, lender))
    if not (whole or parts):
        raise DsirError(
            f"--scores {names} holds no finished scores by the model {model['path']}.\n"
            "Name the --out of a `dsir score` with that model, and let it finish."
        )
    if not (whole or any(len(done) == count for count, done in parts.items())):
        count = min(parts, key=lambda count: 1 - len(parts[count]) / count)
        missing = [f"{k}/{count}" for k in range(1, count + 1) if k not in parts[count]]
        raise DsirError(
            f"--scores {names} lacks part {some_of(missing, 20)}.\n"
            "Run `dsir score` with each such --part, or wait for it."
        )
    lenders = {
        file: lender
        for file in pool.files
        for identity, lender in scored.get(str(file.identity["path"]), ())
        if identity == file.identity
    }
    if others := [file.name for file in pool.files if file not in lenders]:
        why = f"were made with another {', '.join(sorted(differences))}" if differences else "do not hold"
        log.warning("The scores in %s %s, so these are scored again: %s.", names, why, some_of(others))
    return lenders


def _finished(folder: AnyPath) -> Iterator[tuple[AnyPath, JsonObject]]:
    parts = [folder / name for name in sorted(entries_of(folder)) if _FOLDER.fullmatch(name)]
    for place in (folder, *parts):
        manifest = read_json(place / MANIFEST) or {}
        if manifest.get("command") == "score":
            check_format_version(place, manifest["format_version"], FORMAT_VERSION)
            yield place, manifest


def _differences(theirs: dict[str, Any], run: JsonObject) -> list[str]:
    ours = run["settings"] | {"exclude": run["inputs"].get("exclude")}
    names = [name for name in (*_SAME, "exclude") if theirs.get(name) != ours.get(name)]
    names += ["dedupe"] if ours.get("dedupe") and not theirs.get("dedupe") else []
    return ["--" + name.replace("_", "-") for name in names]
