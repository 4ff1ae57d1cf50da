"""An output folder, which one run owns at a time.

run.json says which run that is, and lists each output before it is written. Nothing that is not on
that list is ever replaced or removed. manifest.json comes last, and shows that the run has finished.

An update adds to a finished run's outputs. Until it has finished too, run.json keeps that run's manifest.
"""

import json
import logging
import os
from collections.abc import Container, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

from dsir.errors import DsirError, check_format_version, flag_of, some_of
from dsir.runtime.atomic import UNFINISHED, as_json, read_json, write_json
from dsir.runtime.ledger import RESULTS_VERSION, JsonObject, digest
from dsir.runtime.locks import LEASE_SUFFIX, LOCK, StoreLease, check_leases, lock_folder
from dsir.stores.url import AnyPath, Url, size_of
from dsir.version import VERSION

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
MODEL_FILE = "model.npz"
WORK = ".work"
MANIFEST = "manifest.json"
RUN_FILE = "run.json"
VALIDATION = "validation"
_PART_FOLDERS = ("data", "index", "scores", VALIDATION)
RESERVED_NAMES = (
    RUN_FILE,
    MANIFEST,
    MODEL_FILE,
    "report.json",
    "report.html",
    "excluded.log",
    "duplicates.log",
    "data",
    "index",
    "scores",
)


class OutputFolder:
    """A context that locks a folder for a run. Inside it, call `finished`, then `begin`, then `finish`.

    `run` holds the command, its settings and its inputs, and `work` is its work folder. `overwrite` allows
    replacing another run, but with `same_command_only` only one of the same command. `names` are the files
    that this command may write besides RESERVED_NAMES. With `update`, the manifest of a finished run of the
    same command becomes `base`, and the caller must check that this run may add to it.
    """

    def __init__(
        self,
        path: AnyPath,
        work: AnyPath,
        run: JsonObject,
        overwrite: bool,
        same_command_only: bool = False,
        names: Sequence[str] = (),
        update: bool = False,
    ) -> None:
        self.base: JsonObject | None = None
        self._update = update
        self._reserved_names = (*RESERVED_NAMES, *names)
        self._work = work
        self._overwrite = overwrite
        self._same_command_only = same_command_only
        self._run = json.loads(json.dumps({**run, "kernels_version": RESULTS_VERSION}))
        self.identity = digest(self._run)
        self._lease = StoreLease(path, self.identity) if isinstance(path, Url) else None
        self.path = self._lease.folder if self._lease else path  # write through this: it checks the lease

    def __enter__(self) -> Self:
        if self.path.is_file():
            raise DsirError(f"--out {self.path} is a file. Name a folder.")
        if isinstance(self.path, Url) or not (self.path / LOCK).exists():
            self._inspect()  # before anything is put in what may be someone else's folder
        with ExitStack() as stack:
            if self._lease:
                self._lease.acquire()
                stack.callback(self._lease.close)
            else:
                stack.enter_context(lock_folder(Path(self.path)))
            self._take_over()
            self._lock = stack.pop_all()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with self._lock:
            # The user must now change an input or a flag, and should not need --overwrite for it.
            if isinstance(error, DsirError) and self._is_same_run and not self._owned_files:
                with suppress(DsirError):  # the error may be that the store cannot be reached
                    check_leases(self.path)
                    stored = read_json(self.path / RUN_FILE) or {}
                    if not stored.get("outputs"):  # a copy may have got further
                        (self.path / RUN_FILE).unlink(missing_ok=True)

    def finished(self) -> JsonObject | None:
        """Return the manifest, if this very run has finished and its outputs are still there."""
        manifest = read_json(self.path / MANIFEST) if self._is_same_run else None
        if manifest is None:
            return None
        if changed := self.changed_outputs(manifest):
            if self.base:  # an update writes no earlier output again
                return None
            log.warning(
                "%s was removed or changed after the run, and is written again.", self.path / changed[0]
            )
        elif "outputs" in manifest:
            log.info("%s already holds this run, finished.", self.path)
            return manifest
        (self.path / MANIFEST).unlink(missing_ok=True)
        return None

    def changed_outputs(self, manifest: JsonObject) -> list[str]:
        """Return the outputs of a manifest that are gone, or have another size."""
        sizes = self._file_sizes()
        return [
            file["path"] for file in manifest.get("outputs", ()) if sizes.get(file["path"]) != file["size"]
        ]

    def begin(self, outputs: Sequence[str]) -> None:
        """Clear away another run's results, and record the files that this run is about to write or keep."""
        check_leases(self.path)
        if self.base:
            for name in self._owned_files - set(outputs):  # of an update that was given up
                (self.path / name).unlink(missing_ok=True)
            self._claim(outputs, updating=self.base)
            (self.path / MANIFEST).unlink(missing_ok=True)
            return
        if not (self._is_same_run and isinstance(self.path, Url)):  # or a copy may just have finished
            (self.path / MANIFEST).unlink(missing_ok=True)
        for name in self._owned_files - set(outputs if self._is_same_run else ()):
            (self.path / name).unlink(missing_ok=True)
        if isinstance(self.path, Path):
            for name in _PART_FOLDERS:
                for folder in (*(self.path / name).glob("*/"), self.path / name):
                    with suppress(OSError):  # only empty folders go
                        folder.rmdir()
        self._claim(outputs)

    def manifest(self, summary: JsonObject) -> JsonObject:
        """Return the manifest, which holds `summary`, the run and the sizes of its outputs."""
        sizes = self._file_sizes()
        if missing := self._owned_files - sizes.keys():
            raise DsirError(f"{self.path / min(missing)} was removed during the run. Run again to write it.")
        outputs = [{"path": name, "size": sizes[name]} for name in sorted(self._owned_files)]
        versions = {"format_version": FORMAT_VERSION, "dsir_version": VERSION}
        return {**versions, **summary, **self._run, "outputs": outputs}

    def finish(self, manifest: JsonObject) -> None:
        """Write the manifest, and so mark the run as finished."""
        write_json(self.path / MANIFEST, manifest)
        if self.base:
            self._claim(list(self._owned_files))

    def _take_over(self) -> None:
        """With the lock held, remove what a killed run left, and claim the folder if it has no results."""
        earlier = self._inspect()
        self.was_used = bool(earlier)
        if earlier and not (self._is_same_run or self.base):
            log.info("Replacing the run in %s: %s.", self.path, difference(earlier, self._run))
        if isinstance(self.path, Path):
            for prefix in ("", *(f"{name}/**/" for name in (*_PART_FOLDERS, WORK))):
                for leftover in self.path.glob(f"{prefix}.*{UNFINISHED}"):
                    leftover.unlink()
        elif not earlier:
            with suppress(FileExistsError):
                (self.path / RUN_FILE).write_bytes(as_json(self._run_record([])), exclusive=True)
            self._inspect()
        # Another run's results stay, whole, until `begin`: this one may yet fail on its input.
        if not (self._owned_files or self._is_same_run or self.base):
            (self.path / MANIFEST).unlink(missing_ok=True)
            self._claim([])

    def _run_record(self, outputs: Sequence[str]) -> JsonObject:
        return {
            "format_version": FORMAT_VERSION,
            "dsir_version": VERSION,
            **self._run,
            "outputs": sorted(outputs),
        }

    def _claim(self, outputs: Sequence[str], **others: JsonObject) -> None:
        write_json(self.path / RUN_FILE, self._run_record(outputs) | others)
        self._is_same_run = True
        self._owned_files = set(outputs)

    def _inspect(self) -> JsonObject:
        """Return the folder's run.json, or {}, and note the files it owns. Raise if the folder is refused."""
        earlier = read_json(self.path / RUN_FILE) or {}
        if "kernels_version" not in earlier:
            earlier = {}
        elif earlier["format_version"] != FORMAT_VERSION:
            raise DsirError(
                f"{self.path} was written by a later version of dsir. Upgrade, or choose another --out."
            )
        self._is_same_run = all(earlier.get(key) == value for key, value in self._run.items())
        sizes = self._file_sizes()
        if earlier.get("command") == "sample":
            self._refuse_edited(sizes)
        present = set(sizes)
        self._owned_files = present.intersection(earlier.get("outputs", ()))
        foreign = sorted(present - self._owned_files - ({RUN_FILE, MANIFEST} if earlier else set()))
        if in_the_way := [name for name in foreign if name.split("/")[0] in self._reserved_names]:
            raise DsirError(
                f"{self.path} holds {in_the_way[0]}, which dsir did not write and will not touch.\n"
                "Move it, or choose another --out."
            )
        if self._same_command_only and self._owned_files and earlier["command"] != self._run["command"]:
            raise DsirError(
                f"{self.path} holds the results of `dsir {earlier['command']}`, which would be lost.\n"
                "Choose another --out."
            )
        self._find_base(earlier)
        if self._is_same_run or self._overwrite or self.base:
            return earlier
        if earlier:
            can_update = earlier["settings"] == self._run["settings"] and "min_score" in earlier["settings"]
            raise DsirError(
                f"{self.path} holds another run ({difference(earlier, self._run)}).\n"
                + ("To add the rows of new shards, add --update. " if can_update and not self._update else "")
                + "Add --overwrite to replace it (work that still holds is reused), or choose another --out."
            )
        if foreign:
            raise DsirError(
                f"{self.path} is not empty: it holds {foreign[0]}.\n"
                "Choose another --out, or add --overwrite to write beside what is there."
            )
        return earlier

    def _find_base(self, earlier: JsonObject) -> None:
        """Set `base` for an update, given run.json. Raise if another kind of run would undo an update."""
        updating = earlier.get("updating")
        if not (updating or self._update):
            return
        manifest = read_json(self.path / MANIFEST)
        is_unfinished_update = updating is not None and manifest in (None, updating)
        self._is_same_run &= not is_unfinished_update
        if self._update and earlier.get("command") == self._run["command"]:
            self.base = manifest or updating
        elif is_unfinished_update and not self._overwrite:
            raise DsirError(
                f"{self.path} holds a selection whose --update has not finished.\n"
                "Add --update to finish it, or --overwrite to replace all of it."
            )

    def _refuse_edited(self, sizes: Mapping[str, int]) -> None:
        """Raise if a finished sample's file has changed, since labels may have been added to it."""
        for output in (read_json(self.path / MANIFEST) or {}).get("outputs", ()):
            if sizes.get(output["path"], output["size"]) != output["size"]:
                raise DsirError(
                    f"{self.path / output['path']} was edited after it was sampled, and any labels in it "
                    "would be lost.\nChoose another --out, or move that file away."
                )

    def _file_sizes(self) -> dict[str, int]:
        """Return sizes by relative path: of the top level but for locks and work, and of the part files."""
        work = os.path.join(self._work.resolve(), "")
        sizes: dict[str, int] = {}
        for name, size in entries_of(self.path).items():
            if name in _PART_FOLDERS and size is None:
                for inner, inner_size in entries_of(self.path / name).items():
                    # There may be a folder for each domain or model.
                    files = entries_of(self.path / name / inner) if inner_size is None else {"": inner_size}
                    sizes |= {f"{name}/{inner}/{file}".rstrip("/"): files[file] or 0 for file in files}
            elif name not in (LOCK, LOCK + LEASE_SUFFIX, WORK):
                holds_work = work.startswith(os.path.join((self.path / name).resolve(), ""))
                if not holds_work:
                    sizes[name] = size or 0
        return {name: size for name, size in sizes.items() if not name.endswith((UNFINISHED, ".DS_Store"))}


def finished_manifest(folder: AnyPath, commands: Container[str]) -> JsonObject | None:
    """Return a folder's manifest, or None if none of the `commands` wrote it. Raise if that is unfinished."""
    manifest = read_json(folder / MANIFEST)
    if manifest is None:
        command = (read_json(folder / RUN_FILE) or {}).get("command")
        if command in commands:
            raise DsirError(f"The `dsir {command}` in {folder} has not finished. Give its command again.")
        return None
    if manifest.get("command") not in commands:
        return None
    check_format_version(folder, manifest["format_version"], FORMAT_VERSION)
    return manifest


def entries_of(folder: AnyPath) -> dict[str, int | None]:
    """Return the size of each entry of a folder by name, with None for a folder."""
    if isinstance(folder, Url):
        return {name: entry.size if entry else None for name, entry in folder.entries().items()}
    return {
        entry.name: None if entry.is_dir() and not entry.is_symlink() else size_of(entry) or 0
        for entry in (folder.iterdir() if folder.exists() else ())
    }


def difference(earlier: JsonObject, run: JsonObject) -> str:
    """Say how an earlier run differs from this one."""
    if earlier.get("command") != run["command"]:
        return f"of `dsir {earlier.get('command')}`"
    changes = []
    for name in _changed_keys(earlier["settings"], run["settings"]):
        flag = flag_of(name)
        value = earlier["settings"].get(name)
        changes.append(f"it had no {flag}" if value is None else f"{flag} was {json.dumps(value)}")
    for name in _changed_keys(earlier["inputs"], run["inputs"]):
        paths = _changed_keys(_by_path(earlier["inputs"].get(name)), _by_path(run["inputs"].get(name)))
        changes.append(f"its {name} differs" + (f" in {some_of(paths, 1)}" if paths else ""))
    return "; ".join(changes) or "by another version of dsir"


def _changed_keys(before: JsonObject, after: JsonObject) -> list[str]:
    return [key for key in after | before if before.get(key) != after.get(key)]


def _by_path(files: Any) -> JsonObject:
    """Index an input's files by path. An input that is not a list of files has none."""
    if not isinstance(files, list):
        return {}
    return {file["path"]: file for file in files if isinstance(file, dict) and "path" in file}
