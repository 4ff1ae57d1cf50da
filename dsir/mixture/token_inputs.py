"""What `dsir tokenize` reads: the domains of a pool, or of the folders of select, blend and sample."""

import os
import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dsir.errors import DsirError, UsageError
from dsir.io import paths
from dsir.io.files import IN_MEMORY, stem
from dsir.io.records import Fields, Reader, domain_field_of
from dsir.io.sources import Source, is_given, path_names
from dsir.logs import Log
from dsir.mixture.domains import SHARD_NUMBER, Domains, top_level_domains
from dsir.mixture.weights import WeightsFile, folder_names
from dsir.reporting.text import has_repeats
from dsir.runtime.atomic import read_json
from dsir.runtime.config import Options
from dsir.runtime.ledger import JsonObject
from dsir.runtime.output_folder import MANIFEST, VALIDATION, finished_manifest
from dsir.stores.client import is_http, is_url
from dsir.stores.url import AnyPath, to_path

log = Log(__name__)

_PART = re.compile(r"(?P<run>.+)/data/([^/]+/)?part-\d+\.[^/]+")
_WRITES_ROWS = ("select", "blend", "sample")
_ONE_DOMAIN = "text"  # for data in memory, and for shards with no folder in common


@dataclass(frozen=True)
class TokenInputs:
    training: Domains
    validation: Domains | None = None
    # What --weights, or else the runs that wrote the rows, say of them.
    weights: dict[str, float] = field(default_factory=dict)
    tokenizer: str | None = None
    mixture: WeightsFile | None = None  # of --weights


class _RunFolder(NamedTuple):
    path: AnyPath
    manifest: JsonObject

    def files(self, top: str, name: str) -> dict[str, list[str]]:
        """Return the parts in the folder `top`, by domain. Those outside a domain's folder get `name`."""
        domains = {
            folder: domain for domain, folder in folder_names(self.manifest.get("domains", ())).items()
        }
        by_domain: dict[str, list[str]] = {}
        for output in self.manifest["outputs"]:
            first, _, folder = posixpath.dirname(output["path"]).partition("/")
            if first == top:
                domain = domains.get(folder, folder) or name
                by_domain.setdefault(domain, []).append(str(self.path / output["path"]))
        return by_domain


def writers_of(pool: Source) -> list[JsonObject]:
    """Return the manifests of the runs whose parts a pool has, however those were named."""
    matches = (_PART.fullmatch(file.path) for file in pool.files if not is_http(file.path))
    folders = dict.fromkeys(match["run"] for match in matches if match)
    manifests = (read_json(to_path(folder) / MANIFEST) or {} for folder in folders)
    return [manifest for manifest in manifests if manifest.get("command") in _WRITES_ROWS]


def may_repeat_rows(writers: Sequence[JsonObject]) -> bool:
    """Return whether the runs with these manifests repeat rows, or took theirs from the same files."""
    files = [file["path"] for manifest in writers for file in manifest["inputs"]["pool"]]
    return any(map(has_repeats, writers)) or len(set(files)) < len(files)


def find_token_inputs(options: Options) -> TokenInputs:
    """Find the files and their domains, given the options of `dsir tokenize`."""
    data, domain, domain_field, text_field = (
        options[name] for name in ("paths", "domain", "domain_field", "text_field")
    )
    if options["weights"] is not None:
        path = to_path(options["weights"])
        mixture = WeightsFile.load(path)
        training = Domains.of_weights(data, mixture, path, options)
        return TokenInputs(training, weights=mixture.weights, tokenizer=mixture.tokenizer, mixture=mixture)
    items = data if isinstance(data, list | tuple) else [data] if is_given(data) else []
    runs = [_run_folder(item) for item in items]
    if runs and None not in runs and not domain:
        return _of_runs([run for run in runs if run], domain_field, text_field, options["on_error"])
    reader = Reader.of("text" if text_field is None else text_field, options["on_error"])
    if domain or domain_field is not None:
        return TokenInputs(Domains.find(data, reader, domain, domain_field))
    return TokenInputs(_by_path(Source.find_pool(() if data is None else data, reader)))


def _of_runs(
    runs: Sequence[_RunFolder], domain_field: str | None, text_field: Fields | None, on_error: str
) -> TokenInputs:
    settings = [run.manifest["settings"] for run in runs]
    if text_field is None:
        text_field = settings[0]["text_field"]
        if any(each["text_field"] != text_field for each in settings):
            raise UsageError(
                "These folders were made with different text fields. Name one with --text-field."
            )
    reader = Reader.of(text_field, on_error)
    names = [run.path.resolve().name for run in runs]
    if len(set(names)) < len(names):
        names = [str(run.path) for run in runs]

    def domains_in(top: str) -> Domains | None:
        files: dict[str, list[str]] = {}
        for run, run_name in zip(runs, names, strict=True):
            for name, parts in run.files(top, run_name).items():
                files.setdefault(name, []).extend(parts)
        if not files:
            return None
        domains = Domains.of_sources({name: Source.find(parts, reader) for name, parts in files.items()})
        return (
            domains
            if domain_field is None
            else Domains(domains.pool, domain_field=domain_field_of(domain_field))
        )

    training = domains_in("data")
    if training is None:
        raise DsirError(f"{runs[0].path} holds no rows. Check the path.")
    validation = domains_in(VALIDATION)
    if validation and len(runs) > 1:
        log.warning(
            "The validation rows are left out, since another of these folders may have them as training "
            "rows. To keep them, blend all the data in one run."
        )
        validation = None
    tokenizers = {each.get("tokenizer") for each in settings}
    rows = runs[0].manifest.get("domains", {}) if len(runs) == 1 else {}
    return TokenInputs(
        training=training,
        validation=validation,
        weights={name: row["weight"] for name, row in rows.items()},
        tokenizer=tokenizers.pop() if len(tokenizers) == 1 else None,
    )


def _run_folder(given: object) -> _RunFolder | None:
    """Return the finished run whose rows `given` names, by its folder or by its `data` folder."""
    if not isinstance(given, str | os.PathLike):
        return None
    name = path_names(given)[0].rstrip("/") or "/"
    if is_http(name) or not (is_url(name) or os.path.isdir(name)):
        return None
    folder = to_path(posixpath.dirname(name) or "." if posixpath.basename(name) == "data" else name)
    manifest = finished_manifest(folder, _WRITES_ROWS)
    return _RunFolder(folder, manifest) if manifest else None


def _by_path(pool: Source) -> Domains:
    """Name the domains as `dsir mix` does, but take numbered files for the shards of one domain."""
    if any(file.kind == IN_MEMORY for file in pool.files):
        return Domains(pool, {file.real: _ONE_DOMAIN for file in pool.files})
    by_file = top_level_domains(pool)
    shards = [
        file
        for file in pool.files
        if by_file[file.real] == stem(posixpath.basename(file.path))
        and SHARD_NUMBER.search(by_file[file.real])
    ]
    kinds = {
        file.real: SHARD_NUMBER.sub("", by_file[file.real]).replace("-of-", "").strip("-_.")
        for file in shards
    }
    if len(shards) == len(pool.files) and len(set(kinds.values())) == 1:
        folder = posixpath.basename(paths.common_folder([file.path for file in shards]))
        return Domains(pool, dict.fromkeys(by_file, folder or _ONE_DOMAIN))
    # As web-00.jsonl and web-01.jsonl beside code-00.jsonl.
    counts = Counter(kinds.values())
    return Domains(
        pool, by_file | {real: kind or _ONE_DOMAIN for real, kind in kinds.items() if counts[kind] > 1}
    )
