"""An output folder, which one run owns at a time.

run.json says which run that is, and lists each output before it is written. Nothing that is not on
that list is ever replaced or removed. manifest.json comes last, and marks the run as finished.
"""

import json
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from dsir.errors import DsirError
from dsir.runtime.atomic import UNFINISHED, as_json, read_json, write_json
from dsir.runtime.ledger import KERNELS_VERSION, digest
from dsir.runtime.locks import LEASE_SUFFIX, LOCK, Lease, Lock, check_leases
from dsir.stores.url import AnyPath, Url, size_of

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
WORK = ".work"
_RUN, MANIFEST = "run.json", "manifest.json"
_PART_FOLDERS = ("data", "index", "scores")
OUR_NAMES = (_RUN, MANIFEST, "model.npz", "report.json", "report.html", "excluded.log", *_PART_FOLDERS)


class OutputFolder:
    def __init__(
        self,
        path: AnyPath,
        work: AnyPath,
        run: dict[str, Any],
        overwrite: bool,
        only_its_kind: bool = False,
        names: Sequence[str] = (),
    ) -> None:
        """`run` holds the command, its settings and its inputs. `only_its_kind` spares other commands'.

        `names` are files that this command may write, besides OUR_NAMES.
        """
        self._names = (*OUR_NAMES, *names)
        self._work, self._overwrite = work, overwrite
        self._only_its_kind = only_its_kind
        self._run = json.loads(json.dumps({**run, "kernels_version": KERNELS_VERSION}))
        self.identity = digest(self._run)
        self._lock = Lease(path, self.identity) if isinstance(path, Url) else Lock(path)
        self.path: AnyPath = self._lock.folder  # all that is written to the folder goes by this

    def __enter__(self) -> Self:
        if self.path.is_file():
            raise DsirError(f"--out {self.path} is a file. Name a folder.")
        if isinstance(self.path, Url) or not (self.path / LOCK).exists():
            self._inspect()  # before anything is put in what may be someone else's folder
        self._lock.acquire()
        try:
            self._take()
        except BaseException:
            self._lock.release()
            raise
        return self

    def _take(self) -> None:
        earlier = self._inspect()
        self.was_used = bool(earlier)
        if earlier and not self._same:
            log.info("Replacing the run in %s: %s.", self.path, _difference(earlier, self._run))
        if isinstance(self.path, Path):
            for place in ("", *(f"{name}/**/" for name in (*_PART_FOLDERS, WORK))):
                for leftover in self.path.glob(f"{place}.*{UNFINISHED}"):
                    leftover.unlink()
        elif not earlier:
            with suppress(FileExistsError):
                (self.path / _RUN).write_bytes(as_json(self._claiming([])), exclusive=True)
            self._inspect()
        # Another run's results stay, whole, until `begin`: this one may yet fail on its input.
        if not self._owned and not self._same:
            (self.path / MANIFEST).unlink(missing_ok=True)
            self._claim([])

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            # The user must now change an input or a flag, and should not need --overwrite for it.
            if isinstance(error, DsirError) and self._same and not self._owned:
                with suppress(DsirError):  # the error may be that the store is away
                    check_leases(self.path)
                    if not (read_json(self.path / _RUN) or {}).get("outputs"):  # a copy may have got further
                        (self.path / _RUN).unlink(missing_ok=True)
        finally:
            self._lock.release()

    def finished(self) -> dict[str, Any] | None:
        """The manifest, if this very run has finished and its outputs are still there."""
        if not self._same:
            return None
        if (manifest := read_json(self.path / MANIFEST)) is None:
            return None
        sizes = self._contents()
        changed = [
            its["path"] for its in manifest.get("outputs", ()) if sizes.get(its["path"]) != its["size"]
        ]
        if "outputs" in manifest and not changed:
            log.info("%s already holds this run, finished.", self.path)
            return manifest
        for name in changed[:1]:
            log.warning("%s was removed or changed after the run, and is written again.", self.path / name)
        (self.path / MANIFEST).unlink(missing_ok=True)
        return None

    def begin(self, outputs: Sequence[str]) -> None:
        """Clear away another run's results, and record what this one is about to write."""
        check_leases(self.path)
        if not (self._same and isinstance(self.path, Url)):  # or a copy of this run may just have finished
            (self.path / MANIFEST).unlink(missing_ok=True)
        for name in self._owned - set(outputs if self._same else ()):
            (self.path / name).unlink(missing_ok=True)
        if isinstance(self.path, Path):
            for name in _PART_FOLDERS:
                for folder in (*(self.path / name).glob("*/"), self.path / name):
                    with suppress(OSError):
                        folder.rmdir()
        self._claim(outputs)

    def finish(self, **facts: Any) -> dict[str, Any]:
        sizes = self._contents()
        for name in self._owned - sizes.keys():
            raise DsirError(f"{self.path / name} was removed during the run. Run again to write it.")
        outputs = [{"path": name, "size": sizes[name]} for name in sorted(self._owned)]
        manifest = {"format_version": FORMAT_VERSION, **facts, **self._run, "outputs": outputs}
        write_json(self.path / MANIFEST, manifest)
        return manifest

    def _claiming(self, outputs: Sequence[str]) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **self._run, "outputs": list(outputs)}

    def _claim(self, outputs: Sequence[str]) -> None:
        write_json(self.path / _RUN, self._claiming(outputs))
        self._same, self._owned = True, set(outputs)

    def _inspect(self) -> dict[str, Any]:
        """The run whose folder this is. Refuses the folder if it is not this run's to take."""
        earlier = read_json(self.path / _RUN) or {}
        if "kernels_version" not in earlier:
            earlier = {}
        elif earlier["format_version"] != FORMAT_VERSION:
            raise DsirError(
                f"{self.path} was written by a later version of dsir. Upgrade, or choose another --out."
            )
        self._same = all(earlier.get(key) == value for key, value in self._run.items())
        present = set(self._contents())
        self._owned = present.intersection(earlier.get("outputs", ()))
        foreign = sorted(present - self._owned - ({_RUN, MANIFEST} if earlier else set()))
        if in_the_way := [name for name in foreign if name.split("/")[0] in self._names]:
            raise DsirError(
                f"{self.path} holds {in_the_way[0]}, which dsir did not write and will not touch.\n"
                "Move it, or choose another --out."
            )
        if self._only_its_kind and self._owned and earlier["command"] != self._run["command"]:
            raise DsirError(
                f"{self.path} holds the results of `dsir {earlier['command']}`, which would be lost.\n"
                "Choose another --out."
            )
        if self._same or self._overwrite:
            return earlier
        if earlier:
            raise DsirError(
                f"{self.path} holds another run ({_difference(earlier, self._run)}).\n"
                "Add --overwrite to replace it (work that still holds is reused), or choose another --out."
            )
        if foreign:
            raise DsirError(
                f"{self.path} is not empty: it holds {foreign[0]}.\n"
                "Choose another --out, or add --overwrite to write beside what is there."
            )
        return earlier

    def _contents(self) -> dict[str, int]:
        """Sizes by name: of what is at the top, and in the folders of parts."""
        work, sizes = os.path.join(self._work.resolve(), ""), dict[str, int]()
        for name, size in entries_of(self.path).items():
            if name in _PART_FOLDERS and size is None:
                for inner, its in entries_of(self.path / name).items():  # a folder for each domain or model
                    below = entries_of(self.path / name / inner) if its is None else {"": its}
                    sizes |= {f"{name}/{inner}/{last}".rstrip("/"): n or 0 for last, n in below.items()}
            elif name not in (LOCK, LOCK + LEASE_SUFFIX, WORK) and not work.startswith(
                os.path.join((self.path / name).resolve(), "")
            ):
                sizes[name] = size or 0
        return {name: size for name, size in sizes.items() if not name.endswith((UNFINISHED, ".DS_Store"))}


def entries_of(folder: AnyPath) -> dict[str, int | None]:
    """The size of each entry; None is a folder."""
    if isinstance(folder, Url):
        return {name: its.size if its else None for name, its in folder.entries().items()}
    return {
        entry.name: None if entry.is_dir() and not entry.is_symlink() else size_of(entry) or 0
        for entry in (folder.iterdir() if folder.exists() else ())
    }


def _difference(earlier: dict[str, Any], run: dict[str, Any]) -> str:
    if earlier.get("command") != run["command"]:
        return f"of `dsir {earlier.get('command')}`"
    changes = [
        f"it had no {flag}" if was is None else f"{flag} was {json.dumps(was)}"
        for name in run["settings"] | earlier["settings"]
        if (was := earlier["settings"].get(name)) != run["settings"].get(name)
        for flag in ["--" + name.replace("_", "-")]
    ]
    changes += [
        f"its {name} differs{_which(earlier['inputs'].get(name), run['inputs'].get(name))}"
        for name in run["inputs"] | earlier["inputs"]
        if earlier["inputs"].get(name) != run["inputs"].get(name)
    ]
    return "; ".join(changes) or "by another version of dsir"


def _which(earlier: Any, files: Any) -> str:
    """For two lists of files, those that are not the same in both."""
    lists = [its if isinstance(its, list) else [] for its in (earlier, files)]
    was, now = ({f["path"]: f for f in its if isinstance(f, dict) and "path" in f} for its in lists)
    if not (paths := [path for path in now | was if was.get(path) != now.get(path)]):
        return ""
    return f" in {paths[0]}" + (f" and {len(paths) - 1:,} more" if len(paths) > 1 else "")
