"""`dsir score --part`, and finding the scores of finished runs again for `dsir select --scores`.

Each part of an array job is a run of its own in a folder of its own, so parts share no file and need no lock.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dsir.errors import DsirError, UsageError, check_format_version, flag_of, some_of
from dsir.filters import FILTERS
from dsir.io.files import File
from dsir.io.sources import Source
from dsir.logs import Log
from dsir.runtime.atomic import read_json
from dsir.runtime.ledger import JsonObject, Ledger
from dsir.runtime.output_folder import FORMAT_VERSION, MANIFEST, WORK, entries_of
from dsir.stores.url import AnyPath, to_path

log = Log(__name__)

_PART_FOLDER = re.compile(r"part-\d+-of-\d+")


@dataclass(frozen=True)
class ArrayPart:
    """One of `count` parts of a pool, numbered from 1."""

    number: int
    count: int

    @classmethod
    def parse(cls, given: str) -> "ArrayPart":
        """Parse I/N. Part 0 is part N, so a scheduler may count from either 0 or 1."""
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


def find_score_caches(
    folders: Sequence[AnyPath], pool: Source, record: JsonObject, fitted_chunk: int | None
) -> dict[File, Ledger]:
    """Return the ledger that has each pool file's scores, if a run in `folders` scored it as this run would.

    `record` has this run's settings and inputs, and `fitted_chunk` is the model's own --chunk.
    """
    names = some_of([str(folder) for folder in folders])
    model = record["inputs"]["model"]
    runs = [run for folder in folders for run in _score_runs(folder, model["digest"])]
    if not runs:
        raise DsirError(
            f"--scores {names} holds no finished scores by the model {model['path']}.\n"
            "Name the --out of a `dsir score` with that model, and let it finish."
        )
    _refuse_missing_parts(names, [manifest["settings"].get("part") for _, manifest in runs])
    scored_files: dict[str, list[tuple[JsonObject, Ledger]]] = {}  # by path
    all_differences: set[str] = set()
    for folder, manifest in runs:
        work = to_path(manifest["work_dir"]) if "work_dir" in manifest else folder / WORK
        differences = _differences(manifest, fitted_chunk, record)
        if differences:
            all_differences.update(differences)
        elif manifest["inputs"]["pool"] and not entries_of(work):
            log.warning("%s is gone, and with it what `dsir select` needs of the scores in %s.", work, folder)
        else:
            cache = Ledger(work.absolute())
            for identity in manifest["inputs"]["pool"]:
                scored_files.setdefault(identity["path"], []).append((identity, cache))
    caches = {
        file: cache
        for file in pool.files
        for identity, cache in scored_files.get(str(file.identity["path"]), ())
        if identity == file.identity
    }
    unscored = [file.name for file in pool.files if file not in caches]
    if unscored:
        flags = ", ".join(sorted(all_differences))
        why = f"were made with another {flags}" if flags else "do not hold"
        log.warning("The scores in %s %s, so these are scored again: %s.", names, why, some_of(unscored))
    return caches


def _score_runs(out: AnyPath, model_digest: str) -> Iterator[tuple[AnyPath, JsonObject]]:
    """Yield the folder and manifest of each finished `dsir score` in `out` that used the model."""
    part_folders = [out / name for name in sorted(entries_of(out)) if _PART_FOLDER.fullmatch(name)]
    for folder in (out, *part_folders):
        manifest = read_json(folder / MANIFEST) or {}
        if manifest.get("command") == "score":
            check_format_version(folder, manifest["format_version"], FORMAT_VERSION)
            models = manifest["inputs"].get("models") or [manifest["inputs"]["model"]]
            if any(model["digest"] == model_digest for model in models):
                yield folder, manifest


def _refuse_missing_parts(names: str, parts: Sequence[str | None]) -> None:
    """Raise unless the finished runs, given by their --part, include a whole pool or all parts of one."""
    finished: dict[int, set[int]] = {}  # the parts' numbers, by their count
    for part in (ArrayPart.parse(part or "1/1") for part in parts):
        finished.setdefault(part.count, set()).add(part.number)
    count = max(finished, key=lambda count: len(finished[count]) / count)
    missing = [f"{number}/{count}" for number in range(1, count + 1) if number not in finished[count]]
    if missing:
        raise DsirError(
            f"--scores {names} lacks part {some_of(missing, 20)}.\n"
            "Run `dsir score` with each such --part, or wait for it."
        )


def _differences(manifest: JsonObject, fitted_chunk: int | None, record: JsonObject) -> list[str]:
    """Return the flags by which a score run differs from this run. The cache key decides reuse."""
    scored = {"chunk": fitted_chunk, **manifest["settings"]}
    wanted = record["settings"]
    names = ("text_field", "on_error", "chunk", "where", "per", *FILTERS)
    return [flag_of(name) for name in names if scored.get(name) != wanted.get(name)]
