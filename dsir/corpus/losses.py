"""The record of what --on-error skip left out."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from dsir.corpus.files import File
from dsir.corpus.rows import Rows
from dsir.errors import some_of

log = logging.getLogger(__name__)

MOST_LISTED = 1_000  # bad lines; all are counted

Entry = dict[str, Any]


@dataclass
class Losses:
    """Of consecutive rows. A worker cannot know its line numbers, so parts must be added in order."""

    count: int = 0
    listed: list[Entry] = field(default_factory=list)
    damaged: list[Entry] = field(default_factory=list)  # every one, listed or not
    lines: dict[str, int] = field(default_factory=dict)  # passed, by path

    @classmethod
    def of(cls, parts: Iterable["Losses"]) -> "Losses":
        total = cls()
        for part in parts:
            total.add(part)
        return total

    @classmethod
    def in_manifest(cls, manifest: dict[str, Any]) -> "Losses":
        return cls(
            manifest["documents"]["skipped"], manifest.get("skipped_lines", []), manifest.get("damaged", [])
        )

    def note(self, file: File, rows: Rows) -> None:
        listed, damaged = [], []
        for loss in rows.losses:
            listed.append({"path": file.path, "line": loss.line + 1, "problem": loss.problem})
            listed[-1] |= {"records": loss.records} if loss.records > 1 else {}
            damaged += listed[-1:] if loss.damaged else []
        self.add(Losses(rows.skipped, listed, damaged, {file.path: rows.lines}))

    def add(self, later: "Losses") -> None:
        def moved(entries: list[Entry]) -> list[Entry]:
            return [entry | {"line": entry["line"] + self.lines.get(entry["path"], 0)} for entry in entries]

        self.count += later.count
        self.listed += moved(later.listed[: MOST_LISTED - len(self.listed)])
        self.damaged += moved(later.damaged)
        for path, lines in later.lines.items():
            self.lines[path] = self.lines.get(path, 0) + lines

    def stored(self) -> dict[str, Any]:
        return vars(self)

    def facts(self) -> dict[str, list[Entry]]:
        """For a manifest."""
        return {"skipped_lines": self.listed, "damaged": self.damaged}

    def warn(self, where: str) -> None:
        if self.count:
            first = "".join(
                " The first is {path}, line {line}: {problem}".format(**its) for its in self.listed[:1]
            )
            log.warning("Bad records skipped in %s: %d.%s", where, self.count, first)
        if self.damaged:
            places = ["{path} from line {line}".format(**entry) for entry in self.damaged]
            log.warning("Damaged, and not read to the end: %s.", some_of(places))
