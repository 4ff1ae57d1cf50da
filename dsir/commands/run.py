"""What every command that writes a folder does around its own steps: lock, resume, notes and manifest."""

import html
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass
from fnmatch import fnmatch
from typing import Any, ClassVar, NamedTuple, TypeVar

from dsir.errors import DsirError, UsageError
from dsir.io.sources import PathLike, Source
from dsir.io.spills import SpillFolder
from dsir.io.writer import SUFFIXES
from dsir.options import one_of
from dsir.pipeline.report import PAGE, REPORT
from dsir.reporting.card import CARD, GIT_IGNORE, NOT_PUBLISHED, dataset_card
from dsir.reporting.text import OWN_TOKENS
from dsir.runtime.atomic import as_json, read_json
from dsir.runtime.config import Options, record_of, unrecorded
from dsir.runtime.config_file import config_note
from dsir.runtime.executor import Executor, Threads
from dsir.runtime.ledger import JsonObject, Ledger
from dsir.runtime.notes import Note, remove_note, write_note
from dsir.runtime.output_folder import RESERVED_NAMES, WORK, OutputFolder
from dsir.stores.client import is_url
from dsir.stores.url import AnyPath, to_path

# The frame keeps the page's style and the notebook's style apart.
_FRAME = '<iframe sandbox title="Report" srcdoc="{}" width="100%" height="720" style="border: 0"></iframe>'


@dataclass(frozen=True)
class RunOptions:
    """Where a command runs and writes. None of these can change its result."""

    out: PathLike
    work_dir: PathLike | None
    overwrite: bool
    executor: Executor
    given: Options = field(repr=False)  # all of the command's keyword arguments, for config.yaml

    @classmethod
    def from_options(cls, options: Options) -> "RunOptions":
        executor = executor_of(options["executor"], options["address"], options["workers"], options["quiet"])
        return cls(options["out"], options["work_dir"], options["overwrite"], executor, dict(options))


@dataclass(frozen=True, kw_only=True)
class CommandConfig:
    """The base of each command's config. run.json's settings and inputs are derived from the fields."""

    command: ClassVar[str]
    writes_report: ClassVar[bool] = False
    writes_card: ClassVar[bool] = False
    same_command_only: ClassVar[bool] = False  # whether --overwrite refuses another command's results
    extra_outputs: ClassVar[tuple[str, ...]] = ()  # names that it may write, besides RESERVED_NAMES
    run: RunOptions = unrecorded()

    @property
    def subfolder(self) -> str | None:
        """The folder inside --out to write to, if not --out itself."""
        return None

    @property
    def is_update(self) -> bool:
        """Whether the run adds to a finished one in --out."""
        return False

    @property
    def inputs_outside_out(self) -> object:
        """A config with every input that --out may not hold."""
        return self


@dataclass(frozen=True)
class Run:
    """What a command's steps work with. They call `folder.begin` before they write to `folder.path`."""

    folder: OutputFolder
    record: JsonObject  # the command, its settings and its inputs
    ledger: Ledger
    spill_folder: SpillFolder
    executor: Executor


class StepsResult(NamedTuple):
    summary: JsonObject  # what the manifest says, besides the record and the list of outputs
    report: JsonObject | None = None


class FinishedRun(NamedTuple):
    out: AnyPath
    manifest: JsonObject
    report: JsonObject  # empty for a command that writes none


Config = TypeVar("Config", bound=CommandConfig)


def run_command(
    config: Config,
    steps: Callable[[Config, Run], StepsResult],
    is_intact: Callable[[AnyPath], bool] = lambda out: True,
) -> FinishedRun:
    """Lock the output folder, and run `steps` unless the same run has already finished there.

    An interrupted run resumes because its steps find their finished work in the ledger. `is_intact` may look
    at the locked folder, and return False to have a finished run's outputs written again.
    """
    out, work = output_paths(config)
    record = {"command": config.command, **record_of(config)}
    folder = OutputFolder(
        out,
        work,
        record,
        config.run.overwrite,
        config.same_command_only,
        config.extra_outputs,
        config.is_update,
    )
    # The executor is left first, so that no thread writes to the folder once it is unlocked.
    with folder, config.run.executor.sharing(out, work) as executor:
        spill_folder = SpillFolder.of(work, out, folder.identity)
        manifest = folder.finished() if is_intact(out) else None
        report = read_json(out / REPORT) if config.writes_report else {}
        if manifest is None or report is None:
            summary, report = steps(config, Run(folder, record, Ledger(work), spill_folder, executor))
            manifest = folder.manifest(
                {"token_unit": OWN_TOKENS, **summary} if "tokens" in summary else summary
            )
            _write_notes(config, folder.path, manifest, only_missing=False)
            folder.finish(manifest)
        elif "dsir_version" in manifest:  # or else the run is older than the notes
            _write_notes(config, folder.path, manifest, only_missing=True)
        spill_folder.clear()
    return FinishedRun(out, manifest, report or {})


def _write_notes(config: CommandConfig, out: AnyPath, manifest: JsonObject, only_missing: bool) -> None:
    """Write config.yaml, and the dataset card of a command that has one."""
    # Without `out`, the folder can be moved, and its files are the same wherever it is.
    notes = [config_note(config.command, {**config.run.given, "out": None, "update": "updates" in manifest})]
    if config.writes_card:
        notes += [Note(CARD, dataset_card(manifest)), Note(GIT_IGNORE, NOT_PUBLISHED)]
    elif not only_missing:
        remove_note(out / CARD)
        remove_note(out / GIT_IGNORE)
    for note in notes:
        if not (only_missing and (out / note.name).is_file()):
            write_note(out / note.name, note)


def executor_of(executor: str | None, address: str | None, workers: int | None, quiet: bool) -> Executor:
    """Return the executor that the options of these names ask for. An address implies Ray."""
    default = "local" if address is None else "ray"
    if one_of("--executor", executor or default, ("local", "ray")) == "ray":
        from dsir.runtime.ray_executor import Ray

        if address == "":
            raise UsageError("--address is empty. Give a cluster's HOST:PORT, or auto.")
        return Ray(address, workers, quiet)
    if address is not None:
        raise UsageError("--address is for --executor ray.")
    return Threads(workers, quiet)


def output_paths(config: CommandConfig) -> tuple[AnyPath, AnyPath]:
    """Return the output folder and the work folder, once sure that neither overlaps an input."""
    parts = [f"data/part-00000{suffix}" for suffix in SUFFIXES]
    out = writable_path("--out", config.run.out, config.inputs_outside_out, parts)
    if config.subfolder:
        out = out / config.subfolder
    if config.run.work_dir is None:
        return out, out.absolute() / WORK
    work = writable_path("--work-dir", config.run.work_dir, config)
    out_parts = _real_parts(str(out))
    work_parts = _real_parts(str(work))
    if work_parts == out_parts or any(
        work_parts[: len(out_parts) + 1] == [*out_parts, name] for name in RESERVED_NAMES
    ):
        raise UsageError(f"--work-dir {work} is where the results go. Choose another, or leave it out.")
    return out, work.absolute()


def writable_path(flag: str, given: PathLike, config: object, contents: Iterable[str] = ("",)) -> AnyPath:
    """Return the path that `flag` gives. Raises if writing there would change an input of `config`.

    `contents` are typical files below the path. By default the path is itself a file.
    """
    if not os.fspath(given):
        raise UsageError(f"{flag} is empty. Name a path to write to.")
    path = to_path(given)
    parts = _real_parts(str(path))
    written = [[*parts, *filter(None, name.split("/"))] for name in contents]
    prefix = "/".join([*parts, ""])
    ancestors = {"/".join(parts[: k + 1]) or "/" for k in range(len(parts))}
    for source in _sources_in(config):
        holds_input = any(
            f"{name}/".startswith(prefix) for file in source.files for name in (file.path, file.real)
        )
        patterns = [_real_parts(name) for name in source.names if not os.path.exists(name)]
        would_match = any(_matches(pattern, file) for pattern in patterns for file in written)
        if holds_input or source.folders & ancestors or would_match:
            raise DsirError(
                f"{flag} {given} overlaps the input {source.name}, and inputs are never written to.\n"
                f"Choose another {flag}."
            )
    return path


def _sources_in(value: object) -> Iterator[Source]:
    """Yield every input in a config, however deeply it is nested."""
    if isinstance(value, Source):
        yield value
    elif isinstance(value, RunOptions):  # it has the inputs only as they were given
        return
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _sources_in(item)
    elif isinstance(value, Mapping):
        yield from _sources_in(list(value.values()))
    elif is_dataclass(value):
        yield from _sources_in(getattr(value, "__dict__", {}))


def _real_parts(name: str) -> list[str]:
    return (name if is_url(name) else os.path.realpath(name)).rstrip("/").split("/")


def _matches(pattern: Sequence[str], parts: Sequence[str]) -> bool:
    """Return whether a glob pattern matches a path, or a folder above it. Both are split at the slashes."""
    if not pattern or not parts:
        return not pattern
    if pattern[0] == "**":
        return _matches(pattern[1:], parts) or _matches(pattern, parts[1:])
    return (pattern[0] == parts[0] or fnmatch(parts[0], pattern[0])) and _matches(pattern[1:], parts[1:])


class ResultWithReport:
    """A base for results, which shows their report in a notebook."""

    out: AnyPath
    report: dict[str, Any]

    def _repr_html_(self) -> str | None:
        """Return None for a dry run, and for a run whose page is gone or belongs to a later run."""
        page = self.out / PAGE
        if not page.is_file() or read_json(self.out / REPORT) != json.loads(as_json(self.report)):
            return None
        return _FRAME.format(html.escape(page.read_bytes().decode()))
