"""Tokenizing a pool in one pass, and joining the tokens into each domain's parts.

A segment's tokens go to a spill file, in *pieces*. A piece has consecutive documents of one domain: their
lengths, and then their ids. A part is made of whole pieces, in input order.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dsir.io.reading import Position, SegmentReader, finished_segments, read_segments
from dsir.io.rows import SkippedRecords
from dsir.io.shards import Shard, group_by_size, plan_shards
from dsir.io.spills import SpillFolder
from dsir.io.writer import part_name
from dsir.mixture.domains import NO_DOMAIN, DomainBlock, Domains
from dsir.mixture.weights import folder_names
from dsir.runtime.atomic import atomic_write, release_cache
from dsir.runtime.config import cache_key
from dsir.runtime.executor import Executor, Progress, in_order, ordered, run_on_idle_workers
from dsir.runtime.ledger import JsonObject, LedgerEntry
from dsir.simd.jit import Integers
from dsir.stores.url import AnyPath
from dsir.tokens.files import TokenFormat, TokenLayout
from dsir.tokens.tokenizer import Tokenizer

PART_BYTES = 2 << 30
_BUFFER_BYTES = 16 << 20  # of tokens, which a task sorts by domain before it writes them
_PIECES_PER_PART = 32  # at least, so that a part comes near to its size
_LENGTH_TYPE = np.dtype("<u4")


class Piece(NamedTuple):
    spill: str  # the file's name
    offset: int
    documents: int
    tokens: int


@dataclass(frozen=True)
class TokenPart:
    """One part of a domain."""

    domain: str
    name: str  # its path in the output folder, without a suffix
    pieces: list[Piece]

    @property
    def documents(self) -> int:
        return sum(piece.documents for piece in self.pieces)

    @property
    def size(self) -> int:
        """The number of its tokens."""
        return sum(piece.tokens for piece in self.pieces)


@dataclass
class TokenizedPool:
    """What the pass found."""

    pieces: dict[str, list[Piece]]  # by domain, in input order
    text_bytes: Counter[str]
    rows: int  # that were read, with those that have no token
    skipped: SkippedRecords


class _Documents(NamedTuple):
    """The tokens of some documents of one domain, each with its end-of-text token."""

    domain: str
    lengths: Integers
    ids: NDArray[np.integer]
    text_bytes: int


@dataclass(frozen=True)
class TokenizeJob:
    """What the tasks of `dsir tokenize` need."""

    tokenizer: Tokenizer
    format: TokenFormat
    part_bytes: int
    spills: SpillFolder

    @property
    def dtype(self) -> np.dtype[np.integer]:
        return np.dtype(self.format.dtype(self.tokenizer.size)).newbyteorder("<")

    def tokenize(self, domains: Domains, executor: Executor) -> TokenizedPool:
        """Read a pool, and spill its tokens."""
        domains.refuse_too_many(domains.names)
        total = TokenizedPool({}, Counter(), 0, SkippedRecords())
        shards = plan_shards(domains.pool.files)
        for entries in ordered(executor.map(partial(self._tokenize_shard, domains), shards, "Tokenizing")):
            for metadata, arrays in entries:
                for domain, *place in arrays["pieces"].tolist():
                    total.pieces.setdefault(metadata["names"][domain], []).append(
                        Piece(metadata["key"], *place)
                    )
                total.text_bytes.update(metadata["text_bytes"])
                total.rows += metadata["rows"]
                total.skipped.add(SkippedRecords(**metadata["skipped"]))
            domains.refuse_too_many(list(total.pieces))
        return total

    def plan_parts(self, pool: TokenizedPool, top: str) -> list[TokenPart]:
        """Divide each domain into parts of equal size, in its own folder below `top`."""
        folders = folder_names(pool.pieces)
        parts = []
        for domain, pieces in sorted(pool.pieces.items()):
            tokens = np.array([piece.tokens for piece in pieces])
            count = math.ceil(tokens.sum() * self.dtype.itemsize / self.part_bytes)
            # A piece goes to the part that has its middle. A huge document may leave out some numbers.
            labels = ((np.cumsum(tokens) - tokens / 2) * count // tokens.sum()).tolist()
            groups = [
                [piece for _, piece in group]
                for _, group in groupby(zip(labels, pieces, strict=True), itemgetter(0))
            ]
            for number, group in enumerate(groups):
                parts.append(
                    TokenPart(domain, f"{top}/{folders[domain]}/{part_name(number, len(groups))}", group)
                )
        return parts

    def write(self, parts: Sequence[TokenPart], out: AnyPath, executor: Executor) -> None:
        """Write the parts, each with its index, to the folder `out`."""
        in_order(
            executor.map(
                partial(self._write_part, out.absolute()), parts, "Writing", brief=True, unit="token"
            )
        )

    def _tokenize_shard(self, domains: Domains, shard: Shard, progress: Progress) -> list[LedgerEntry]:
        def key_at(start: Position) -> str:
            return cache_key("tokens", self.spills.run, shard, start)  # the run stands for all its settings

        def entry_at(start: Position) -> LedgerEntry | None:
            return self.spills.ledger.load_written(key_at(start), [self.spills.folder / key_at(start)])

        entries, start = finished_segments(shard, entry_at)
        for segment in read_segments(start, partial(domains.read, shard, progress)):
            entries.append(self._tokenize_segment(domains, key_at(segment.start), segment))
        return entries

    def _tokenize_segment(
        self, domains: Domains, key: str, segment: SegmentReader[DomainBlock]
    ) -> LedgerEntry:
        skipped = SkippedRecords()
        text_bytes: Counter[str] = Counter()
        indices: dict[str, int] = {}
        pieces = []
        rows = 0

        def blocks() -> Iterator[DomainBlock]:
            nonlocal rows
            for block in segment:
                domains.refuse_too_many(list(dict.fromkeys([*indices, *block.names])))
                without_domain = int(np.count_nonzero(block.indices_among([NO_DOMAIN]) == 0))
                skipped.note(block.file, block.rows)
                skipped.count += without_domain
                rows += len(block.domains) - without_domain
                yield block

        path = self.spills.folder / key
        by_block = run_on_idle_workers(partial(self._encode, block) for block in blocks())
        encoded = (documents for of_block in by_block for documents in of_block)
        with atomic_write(path) as file:
            for buffered in group_by_size(encoded, lambda documents: documents.ids.nbytes, _BUFFER_BYTES):
                for name, of_domain in groupby(sorted(buffered, key=itemgetter(0)), itemgetter(0)):
                    runs = list(of_domain)
                    text_bytes[name] += sum(documents.text_bytes for documents in runs)
                    index = indices.setdefault(name, len(indices))
                    pieces += [(index, *place) for place in self._write_pieces(file, runs)]
        metadata: JsonObject = {"key": key, "next": segment.next, "names": list(indices), "rows": rows}
        metadata |= {"text_bytes": text_bytes, "skipped": skipped.stored()}
        arrays = {"pieces": np.array(pieces, np.int64).reshape(-1, 4)}
        self.spills.ledger.put_written(key, [path], metadata, **arrays)
        return metadata, arrays

    def _encode(self, block: DomainBlock) -> list[_Documents]:
        """Return a block's documents by domain. A row that has no token is left out."""
        results = []
        for k, name in enumerate(block.names):
            is_member = block.domains == k
            if name == NO_DOMAIN or not is_member.any():
                continue
            texts = block.rows.batch if is_member.all() else block.rows.batch.take(is_member)
            ids, lengths = self.tokenizer.encode_batch(texts)
            text_bytes = int(texts.sizes[lengths > 0].sum())
            lengths = lengths[lengths > 0]
            if len(lengths):
                with_ends = np.insert(ids.astype(self.dtype), np.cumsum(lengths), self.tokenizer.eos_id)
                results.append(_Documents(name, lengths + 1, with_ends, text_bytes))
        return results

    def _write_pieces(self, file: BinaryIO, runs: Sequence[_Documents]) -> Iterator[tuple[int, int, int]]:
        """Write some documents of one domain. Yields each piece's offset, documents and tokens."""
        lengths = np.concatenate([documents.lengths for documents in runs])
        ids = np.concatenate([documents.ids for documents in runs])
        piece_tokens = max(self.part_bytes // (_PIECES_PER_PART * self.dtype.itemsize), 1)
        starts = np.cumsum(lengths) - lengths
        cuts = np.flatnonzero(np.diff(starts // piece_tokens)) + 1
        for piece_lengths, piece_ids in zip(
            np.split(lengths, cuts), np.split(ids, starts[cuts]), strict=True
        ):
            yield file.tell(), len(piece_lengths), len(piece_ids)
            file.write(piece_lengths.astype(_LENGTH_TYPE).data)
            file.write(piece_ids.data)

    def _write_part(self, out: AnyPath, part: TokenPart, progress: Progress) -> None:
        paths = [out / f"{part.name}{suffix}" for suffix in self.format.suffixes]
        key = cache_key("token part", self.spills.run, str(out), part.name, part.pieces)
        if self.spills.ledger.load_written(key, paths):
            return
        lengths = []
        with atomic_write(paths[0]) as file:
            for piece_lengths, ids in self._read_pieces(part.pieces):
                file.write(ids)
                lengths.append(piece_lengths)
                progress(len(ids) // self.dtype.itemsize)
        release_cache(paths[0])
        layout = TokenLayout(np.concatenate(lengths, dtype=np.int64), self.dtype.name, self.tokenizer.name)
        for path, write_index in zip(paths[1:], self.format.indexes.values(), strict=True):
            with atomic_write(path) as file:
                write_index(file, layout)
        self.spills.ledger.put_written(key, paths, {})

    def _read_pieces(self, pieces: Iterable[Piece]) -> Iterator[tuple[NDArray[np.uint32], bytes]]:
        """Yield each piece's lengths, and its ids as they are stored."""
        for spill, of_spill in groupby(pieces, lambda piece: piece.spill):
            with (self.spills.folder / spill).open("rb") as file:
                for piece in of_spill:
                    file.seek(piece.offset)
                    lengths = np.frombuffer(file.read(piece.documents * _LENGTH_TYPE.itemsize), _LENGTH_TYPE)
                    yield lengths, file.read(piece.tokens * self.dtype.itemsize)
