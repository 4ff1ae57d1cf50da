"""An output folder, which one run owns at a time.

run.json says which run that is, and lists each output before it is written. Nothing that is not on
that list is ever replaced or removed. manifest.json comes last, and marks the run as finished.
"""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from dsir.errors import DsirError
from dsir.runtime.files import UNFINISHED, read_json, write_json
from dsir.runtime.ledger import KERNELS_VERSION, digest

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
WORK = ".work"
_RUN, _MANIFEST, _LOCK = "run.json", "manifest.json", ".dsir.lock"
_PART_FOLDERS = ("data", "index", "scores")
OUR_NAMES = (_RUN, _MANIFEST, "model.npz", "report.json", "report.html", "excluded.log", *_PART_FOLDERS)


class OutputFolder:
    def __init__(
        self,
        path: Path,
        work: Path,
        run: dict[str, Any],
        overwrite: bool,
        only_its_kind: bool = False,
        names: Sequence[str] = (),
    ) -> None:
        """`run` holds the command, its settings and its inputs. `only_its_kind` spares other commands'.

        `names` are files that this command may write, besides OUR_NAMES.
        """
        self._names = (*OUR_NAMES, *names)
        self.path, self._work, self._overwrite = path, work, overwrite
        self._only_its_kind = only_its_kind
        self._run = json.loads(json.dumps({**run, "kernels_version": KERNELS_VERSION}))
        self.identity = digest(self._run)
        self._lock = FileLock(path / _LOCK, timeout=0)

    def __enter__(self) -> Self:
        if self.path.exists() and not self.path.is_dir():
            raise DsirError(f"--out {self.path} is a file. Name a folder.")
        if not (self.path / _LOCK).exists():
            self._inspect()  # before anything is put in what may be someone else's folder
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise DsirError(
                f"Another run is writing to {self.path}. Wait for it, or choose another --out."
            ) from None
        try:
            self._inspect()
            for place in ("", *(f"{name}/**/" for name in (*_PART_FOLDERS, WORK))):
                for leftover in self.path.glob(f"{place}.*{UNFINISHED}"):
                    leftover.unlink()
            # Another run's results stay, whole, until `begin`: this one may yet fail on its input.
            if not self._owned and not self._same:
                self._claim([])
        except BaseException:
            self._lock.release()
            raise
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            # The user must now change an input or a flag, and should not need --overwrite for it.
            if isinstance(error, DsirError) and self._same and not self._owned:
                (self.path / _RUN).unlink(missing_ok=True)
        finally:
            self._lock.release()

    def finished(self) -> dict[str, Any] | None:
        """The manifest, if this very run has finished and its outputs are still there."""
        if not self._same:
            return None
        manifest = read_json(self.path / _MANIFEST) or {}
        if outputs := manifest.get("outputs"):
            changed = [
                output["path"] for output in outputs if not self._holds(output["path"], output["size"])
            ]
            if not changed:
                log.info("%s already holds this run, finished.", self.path)
                return manifest
            log.warning(
                "%s was removed or changed after the run, and is written again.", self.path / changed[0]
            )
        (self.path / _MANIFEST).unlink(missing_ok=True)
        return None

    def _holds(self, name: str, size: int) -> bool:
        return (self.path / name).is_file() and (self.path / name).stat().st_size == size

    def begin(self, outputs: Sequence[str]) -> None:
        """Clear away another run's results, and record what this one is about to write."""
        (self.path / _MANIFEST).unlink(missing_ok=True)
        for name in self._owned - set(outputs if self._same else ()):
            (self.path / name).unlink(missing_ok=True)
        for name in _PART_FOLDERS:
            for folder in (*(self.path / name).glob("*/"), self.path / name):
                with suppress(OSError):
                    folder.rmdir()
        self._claim(outputs)

    def finish(self, **facts: Any) -> dict[str, Any]:
        outputs = [{"path": name, "size": (self.path / name).stat().st_size} for name in sorted(self._owned)]
        manifest = {"format_version": FORMAT_VERSION, **facts, **self._run, "outputs": outputs}
        write_json(self.path / _MANIFEST, manifest)
        return manifest

    def _claim(self, outputs: Sequence[str]) -> None:
        write_json(
            self.path / _RUN, {"format_version": FORMAT_VERSION, **self._run, "outputs": list(outputs)}
        )
        self._same, self._owned = True, set(outputs)

    def _inspect(self) -> None:
        """Learn whose folder this is, and refuse it if it is not this run's to take."""
        earlier = read_json(self.path / _RUN) or {}
        if "kernels_version" not in earlier:
            earlier = {}
        elif earlier["format_version"] != FORMAT_VERSION:
            raise DsirError(
                f"{self.path} was written by a later version of dsir. Upgrade, or choose another --out."
            )
        self._same = all(earlier.get(key) == value for key, value in self._run.items())
        present = self._contents()
        self._owned = present.intersection(earlier.get("outputs", ()))
        foreign = sorted(present - self._owned - ({_RUN, _MANIFEST} if earlier else set()))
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
            return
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

    def _contents(self) -> set[str]:
        names: set[str] = set()
        for entry in self.path.iterdir() if self.path.exists() else ():
            if entry.name in _PART_FOLDERS and _is_folder(entry):
                for inner in entry.iterdir():  # `blend --by-domain` has a folder for each domain
                    files = inner.iterdir() if _is_folder(inner) else [inner]
                    names.update(file.relative_to(self.path).as_posix() for file in files)
            elif entry.name not in (_LOCK, WORK) and not self._work.resolve().is_relative_to(entry.resolve()):
                names.add(entry.name)
        return {name for name in names if not name.endswith((UNFINISHED, ".DS_Store"))}


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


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
        f"its {name} differs"
        for name in run["inputs"] | earlier["inputs"]
        if earlier["inputs"].get(name) != run["inputs"].get(name)
    ]
    return "; ".join(changes) or "by another version of dsir"
