"""Which domain a row belongs to: by its file, by a field, or by the cluster that it is nearest."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from dsir.errors import DsirError, UsageError, some_of
from dsir.features.hashing import digests
from dsir.io import paths
from dsir.io.files import IN_MEMORY, File, in_utf8, stem
from dsir.io.reading import Position, SegmentBlock, read_blocks
from dsir.io.records import Reader, domain_field_of, why_no_label
from dsir.io.rows import RowBlock
from dsir.io.shards import Shard
from dsir.io.sources import Data, NamedData, Source, is_given, named_paths
from dsir.mixture.clusters import Clusters
from dsir.mixture.weights import CLUSTERS_FILE, WeightsFile
from dsir.runtime.config import Options, cache_key, input_files, setting
from dsir.runtime.executor import Progress
from dsir.simd.jit import Integers
from dsir.stores.client import without_query
from dsir.stores.url import AnyPath

log = logging.getLogger(__name__)

MAX_DOMAINS = 1_000
SHARD_NUMBER = re.compile(r"\d{2,}")
NAMING_ADVICE = "Name the domains with --domain-field or --domain NAME=PATH, or find some with --clusters K."
NO_DOMAIN = ""  # the domain of a row that lacks the domain field, and is skipped


class DomainBlock(NamedTuple):
    file: File
    rows: RowBlock
    names: list[str]  # of domains
    domains: Integers  # each row's index in `names`

    def indices_among(self, names: Sequence[str]) -> Integers:
        """Return the index of each row's domain among other `names`, or -1 if it is not one of them."""
        indices = {name: k for k, name in enumerate(names)}
        return np.array([indices.get(name, -1) for name in self.names], np.int64)[self.domains]


@dataclass(frozen=True)
class Domains:
    """A pool, with one way to tell its domains apart: `by_file`, `domain_field` or `clusters`."""

    pool: Source
    by_file: dict[str, str] = field(default_factory=dict)  # each file's domain, by its real path
    domain_field: str | None = None
    clusters: Clusters | None = None
    all_columns: bool = False  # whether to read all of a table's columns

    @classmethod
    def find(
        cls,
        pool: Data | None,
        reader: Reader,
        domain: NamedData | None = None,
        domain_field: str | None = None,
        clustered: bool = False,
    ) -> "Domains":
        """Find the files that these options name. If `clustered`, the caller is to add the clusters."""
        named = domain if isinstance(domain, Mapping) else named_paths("--domain", domain)
        if [bool(named), domain_field is not None, clustered].count(True) > 1:
            raise UsageError("Give only one of --domain, --domain-field and --clusters.")
        if named:
            domains = cls.of_sources({name: Source.find_pool(data, reader) for name, data in named.items()})
            if pool is not None and is_given(pool):
                domains.warn_of_left_out(Source.find_pool(pool, reader).files)
            return domains
        source = Source.find_pool(() if pool is None else pool, reader)
        if domain_field is not None or clustered:
            return cls(source, domain_field=domain_field_of(domain_field))
        if any(file.kind == IN_MEMORY for file in source.files):
            raise UsageError(
                "A Dataset or a table has no name to call a domain by. Give domain={NAME: dataset, ...}, "
                "domain_field or clusters."
            )
        by_file = top_level_domains(source)
        names = sorted(set(by_file.values()))
        if len(names) > 1 and len({SHARD_NUMBER.sub("", name) for name in names}) == 1:
            log.warning(
                "The domains are named like shards of one corpus: %s. %s", some_of(names), NAMING_ADVICE
            )
        return cls(source, by_file)

    @classmethod
    def of_sources(cls, sources: Mapping[str, Source]) -> "Domains":
        """Join the files of each named domain into one pool."""
        by_file: dict[str, str] = {}
        for name, source in sources.items():
            for file in source.files:
                first_name = by_file.setdefault(file.real, name)
                if first_name != name:
                    raise DsirError(
                        f"{file.name} is in both {first_name} and {name}. Give it to one of them."
                    )
        parts = list(sources.values())
        pool = replace(
            parts[0],
            names=[name for part in parts for name in part.names],
            files=[file for part in parts for file in part.files],
            folders=set().union(*(part.folders for part in parts)),
            other_splits=dict(sum((Counter(part.other_splits) for part in parts), Counter[str]())),
        )
        return cls(pool, by_file)

    @classmethod
    def of_weights(
        cls, pool: Data | None, weights: WeightsFile, path: AnyPath, options: Options
    ) -> "Domains":
        """Read the pool as `dsir mix` did for the `weights` at `path`, unless the `options` say otherwise."""
        text_field = weights.text_field if options["text_field"] is None else options["text_field"]
        reader = Reader.of(text_field, options["on_error"])
        if options["domain"] or options["domain_field"] is not None:
            return cls.find(pool, reader, options["domain"], options["domain_field"])
        if weights.split_by == "clusters":
            domains = cls.find(pool, reader, clustered=True)
            return replace(domains, clusters=Clusters.load(path.with_name(CLUSTERS_FILE)))
        if weights.split_by == "paths":
            patterns = {name: domain.paths for name, domain in weights.domains.items()}
            if pool is None or not is_given(pool):
                if without_paths := [name for name in patterns if not patterns[name]]:
                    raise UsageError(f"{path} has no paths for {some_of(without_paths)}. Give each --domain.")
                return cls.find(None, reader, patterns)
            source = Source.find_pool(pool, reader)
            by_file = {
                file.real: name
                for name in patterns
                for file in paths.find([p for p in patterns[name] if paths.matches_anything(p)]).files
            }
            if files := [file for file in source.files if file.real in by_file]:
                domains = cls(replace(source, files=files), {file.real: by_file[file.real] for file in files})
                domains.warn_of_left_out(source.files)
                return domains
        return cls.find(pool, reader, domain_field=weights.domain_field)

    @property
    def names(self) -> list[str]:
        """The domains that are known before any row is read."""
        return self.clusters.names if self.clusters else sorted(set(self.by_file.values()))

    def shard_key(self, shard: Shard) -> str:
        """Return a cache key for what `read` gives of a shard. It leaves out the pool's other files."""
        by_file = [self.by_file.get(span.file.real) for span in shard.spans]
        return cache_key(shard, vars(self) | {"pool": self.pool.reader, "by_file": by_file})

    def patterns(self) -> dict[str, list[str]]:
        """Return the patterns that match each domain's files, if the domains go by file."""
        files: dict[str, list[File]] = {}
        for file in self.pool.files if self.by_file else ():
            files.setdefault(self.by_file[file.real], []).append(file)
        return {name: paths.patterns(files[name]) for name in files}

    def read(self, shard: Shard, progress: Progress, start: Position) -> Iterator[SegmentBlock[DomainBlock]]:
        """Yield a shard's blocks from `start`, with each row's domain."""
        columns = [self.domain_field] if self.domain_field else []
        spans = read_blocks(shard, self.pool.reader, progress, None if self.all_columns else columns, start)
        for index, (span, blocks) in enumerate(spans, start[0]):
            for rows in blocks:
                block = DomainBlock(span.file, rows, *self._domains_of(span.file, rows))
                yield SegmentBlock(block, [index, rows.stop], int(rows.sizes.sum()))

    def warn_of_left_out(self, files: Sequence[File]) -> None:
        if left_out := [file.name for file in files if file.real not in self.by_file]:
            log.warning("In no --domain, and left out: %s.", some_of(left_out))

    def refuse_too_many(self, names: Sequence[str]) -> None:
        if len(names) > MAX_DOMAINS:
            raise self.too_many_error(f"more than {MAX_DOMAINS:,} domains", names)

    def too_many_error(self, amount: str, names: Sequence[str]) -> DsirError:
        such_as = ", ".join(repr(name[:40]) for name in names[:3])
        if not self.domain_field:
            return DsirError(f"The pool's files make {amount}, such as {such_as}.\n{NAMING_ADVICE}")
        return DsirError(
            f"--domain-field {self.domain_field} makes {amount}, such as {such_as}. That is probably the "
            "wrong field.\nName one with a few distinct values, such as a source, or use --clusters K."
        )

    def _domains_of(self, file: File, rows: RowBlock) -> tuple[list[str], Integers]:
        if self.clusters:
            return self.clusters.names, self.clusters.assign(rows.batch)
        if not self.domain_field:
            return [self.by_file[file.real]], np.zeros(len(rows.batch), np.int64)
        labels = rows.records(np.arange(len(rows.batch))).labels(self.domain_field)
        if not self.pool.reader.skips and not labels.sizes.all():
            row = int(labels.sizes.argmin())
            line = rows.records(np.array([row])).lines()[0].encode()
            raise DsirError(
                f"{rows.where(row)}: {why_no_label(line, self.domain_field)}\n"
                "Check --domain-field, or add --on-error skip to leave out rows without a domain.",
            )
        _, first_rows, domains = np.unique(digests(labels)[:, 0], return_index=True, return_inverse=True)
        return [labels[row] for row in first_rows.tolist()], domains


@dataclass(frozen=True)
class DomainsConfig:
    """The pool and its domains, as a section of a command's config."""

    domains: Domains = input_files("pool", lambda domains: domains.pool.identity)
    file_domains: list[str] = input_files("domains")
    text_field: str | list[str] = setting("text_field")
    on_error: str = setting("on_error")
    domain_field: str | None = setting("domain_field", omit=None)

    @classmethod
    def of(cls, domains: Domains) -> "DomainsConfig":
        pool = domains.pool
        file_domains = [domains.by_file[file.real] for file in pool.files] if domains.by_file else []
        return cls(domains, file_domains, pool.reader.setting, pool.reader.on_error, domains.domain_field)


def top_level_domains(pool: Source) -> dict[str, str]:
    """Name each file's domain after its path.

    Each of several arguments is a domain. So is each entry of a single folder, or of a pattern's fixed part.
    """
    arguments = [_parts(name) for name in pool.names]
    roots = [_parts(paths.pattern_root(name)) for name in pool.names]
    # Arguments such as web/train and code/train are told apart by the first level at which they differ.
    names_clash = len({parts[-1] for parts in arguments}) < len(set(arguments))
    common = len(PurePath(os.path.commonpath([PurePath(*parts) for parts in arguments])).parts)
    levels = {}  # for each root, which part of a path below it names the domain
    for root, argument in zip(roots, arguments, strict=True):
        if names_clash:
            levels[root] = common
        else:
            is_a_domain = len(arguments) > 1 and root == argument
            levels[root] = len(root) - 1 if is_a_domain else len(root)
    roots_per_branch = Counter(root[: common + 1] for root in levels)
    by_file = {}
    for file in pool.files:
        parts = _parts(file.name)
        root = next(parts[:n] for n in range(len(parts), 0, -1) if parts[:n] in levels)
        if names_clash and root != parts and roots_per_branch[root[: common + 1]] > 1:
            name = "/".join(root[common:])  # such as en/web and en/code, beside de/web
        else:
            name = parts[levels[root]] if levels[root] < len(parts) - 1 else stem(parts[-1])
        by_file[file.real] = in_utf8(name)
    return by_file


def _parts(name: str) -> tuple[str, ...]:
    return PurePath(os.path.abspath(without_query(name))).parts
