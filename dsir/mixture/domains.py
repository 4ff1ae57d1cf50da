"""Which domain a row belongs to: by its file, by a field, or by the cluster that it is nearest."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePath

import numpy as np

from dsir.errors import DsirError, UsageError, some_of
from dsir.features.hashing import digests
from dsir.io import paths
from dsir.io.files import HELD, File, in_utf8, stem
from dsir.io.reading import Position, SegmentBlock, read_blocks
from dsir.io.records import Reader, domain_field_of, why_no_label
from dsir.io.rows import RowBlock
from dsir.io.shards import Shard
from dsir.io.sources import Data, NamedData, Source, is_given, named_paths
from dsir.mixture.clusters import Clusters
from dsir.runtime.executor import Progress
from dsir.simd.jit import Integers
from dsir.stores.client import without_query

log = logging.getLogger(__name__)

MOST = 1_000
WAYS = "Name the domains with --domain-field or --domain NAME=PATH, or find some with --clusters K."
NO_DOMAIN = ""
# Rows, with some names and each row's place among them. A skipped row has NO_DOMAIN.
Block = tuple[File, RowBlock, list[str], Integers]


@dataclass(frozen=True)
class Domains:
    """A pool, with one way to tell its domains apart."""

    pool: Source
    of_files: dict[str, str] = field(default_factory=dict)  # by real path
    label: str | None = None  # the field
    clusters: Clusters | None = None
    whole: bool = False  # read all of a table's columns

    @classmethod
    def find(
        cls,
        pool: Data | None,
        reader: Reader,
        domain: NamedData | None,
        domain_field: str | None,
        clusters: bool,
    ) -> "Domains":
        """With `clusters`, the caller is still to supply them."""
        named = domain if isinstance(domain, Mapping) else named_paths("--domain", domain)
        if bool(named) + (domain_field is not None) + clusters > 1:
            raise UsageError("Give only one of --domain, --domain-field and --clusters.")
        if named:
            found = cls.named({name: Source.find_pool(places, reader) for name, places in named.items()})
            if pool is not None and is_given(pool):
                found.warn_of_others(Source.find_pool(pool, reader).files)
            return found
        source = Source.find_pool(() if pool is None else pool, reader)
        if domain_field is not None or clusters:
            return cls(source, label=domain_field_of(domain_field))
        if any(file.kind == HELD for file in source.files):
            raise UsageError(
                "A Dataset or a table has no name to call a domain by. Give domain={NAME: dataset, ...}, "
                "domain_field or clusters."
            )
        return cls(source, _top_level(source))

    @classmethod
    def named(cls, sources: Mapping[str, Source]) -> "Domains":
        of_files: dict[str, str] = {}
        for name, source in sources.items():
            for file in source.files:
                if (other := of_files.setdefault(file.real, name)) != name:
                    raise DsirError(f"{file.name} is in both {other} and {name}. Give it to one of them.")
        parts = list(sources.values())
        names, files = [n for part in parts for n in part.names], [f for part in parts for f in part.files]
        folders = set().union(*(part.folders for part in parts))
        other_splits = dict(sum((Counter(part.other_splits) for part in parts), Counter[str]()))
        pool = replace(parts[0], names=names, files=files, folders=folders, other_splits=other_splits)
        return cls(pool, of_files)

    @property
    def names(self) -> list[str]:
        """Those that are known before any row is read."""
        return self.clusters.names if self.clusters else sorted(set(self.of_files.values()))

    @property
    def inputs(self) -> dict[str, object]:
        of_files = [self.of_files.get(file.real) for file in self.pool.files]
        return {"pool": self.pool.identity} | ({"domains": of_files} if self.of_files else {})

    def identity(self, shard: Shard) -> list[object]:
        """All that the domains and the text of a shard's rows depend on."""
        of_files = [self.of_files.get(span.file.real) for span in shard.spans]
        ways = [of_files, self.label, self.clusters and self.clusters.identity]
        return [shard.identity, self.pool.reader.identity, ways, *["whole"] * self.whole]

    def places(self) -> dict[str, list[str]]:
        """For domains that are files, the patterns that find each one's."""
        files: dict[str, list[File]] = {}
        for file in self.pool.files if self.of_files else ():
            files.setdefault(self.of_files[file.real], []).append(file)
        return {name: paths.patterns(its) for name, its in files.items()}

    def read(self, shard: Shard, progress: Progress, start: Position) -> Iterator[SegmentBlock[Block]]:
        keep = None if self.whole else [self.label] if self.label else []
        for index, (span, blocks) in enumerate(
            read_blocks(shard, self.pool.reader, progress, keep, start), start[0]
        ):
            for rows in blocks:
                if self.label:
                    names, owners = self._labelled(self.label, rows)
                elif self.clusters:
                    names, owners = self.clusters.names, self.clusters.assign(rows.batch)
                else:
                    names, owners = [self.of_files[span.file.real]], np.zeros(len(rows.batch), np.int64)
                yield SegmentBlock(
                    (span.file, rows, names, owners), [index, rows.stop], int(rows.sizes.sum())
                )

    def warn_of_others(self, files: Sequence[File]) -> None:
        if left := [file.name for file in files if file.real not in self.of_files]:
            log.warning("In no --domain, and left out: %s.", some_of(left))

    def refuse_many(self, names: Sequence[str]) -> None:
        if len(names) > MOST:
            raise self.too_many(f"more than {MOST:,} domains", names)

    def too_many(self, amount: str, names: Sequence[str]) -> DsirError:
        such_as = ", ".join(repr(name[:40]) for name in names[:3])
        if not self.label:
            return DsirError(f"The pool's files make {amount}, such as {such_as}.\n{WAYS}")
        return DsirError(
            f"--domain-field {self.label} makes {amount}, such as {such_as}. That is probably the "
            "wrong field.\nName one with a few distinct values, such as a source, or use --clusters K."
        )

    def _labelled(self, field: str, rows: RowBlock) -> tuple[list[str], Integers]:
        labels = rows.records(np.arange(len(rows.batch))).labels(field)
        if not self.pool.reader.skips and not labels.sizes.all():
            row = int(labels.sizes.argmin())
            line = rows.records(np.array([row])).lines()[0].encode()
            raise DsirError(
                f"{rows.where(row)}: {why_no_label(line, field)}\n"
                "Check --domain-field, or add --on-error skip to leave out rows without a domain.",
            )
        _, firsts, owners = np.unique(digests(labels)[:, 0], return_index=True, return_inverse=True)
        return [labels[row] for row in firsts.tolist()], owners


def _top_level(pool: Source) -> dict[str, str]:
    """Each of several arguments is a domain; so is each entry of one folder, or of a pattern's fixed part."""
    given = [_parts(name) for name in pool.names]
    roots = [_parts(paths.fixed_part(name)) for name in pool.names]
    # Arguments such as web/train and code/train are told apart by the first level at which they differ.
    clash = len({parts[-1] for parts in given}) < len(set(given))
    shared = len(PurePath(os.path.commonpath([PurePath(*parts) for parts in given])).parts)
    levels = {
        root: shared if clash else len(root) - (len(given) > 1 and root == parts)
        for root, parts in zip(roots, given, strict=True)
    }
    crowds, found = Counter(root[: shared + 1] for root in levels), {}
    for file in pool.files:
        parts = _parts(file.name)
        root = next(parts[:n] for n in range(len(parts), 0, -1) if parts[:n] in levels)
        if clash and root != parts and crowds[root[: shared + 1]] > 1:  # such as en/web, en/code and de/web
            name = "/".join(root[shared:])
        else:
            name = parts[levels[root]] if levels[root] < len(parts) - 1 else stem(parts[-1])
        found[file.real] = in_utf8(name)
    names = sorted(set(found.values()))
    if len(names) > 1 and len({re.sub(r"\d{2,}", "", name) for name in names}) == 1:
        log.warning("The domains are named like shards of one corpus: %s. %s", some_of(names), WAYS)
    return found


def _parts(name: str) -> tuple[str, ...]:
    return PurePath(os.path.abspath(without_query(name))).parts
