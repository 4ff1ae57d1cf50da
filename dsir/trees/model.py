"""A trained parser: how it parses, and how it is stored."""

import json
import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass, replace
from io import BytesIO
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np

from dsir.errors import DsirError, check_format_version
from dsir.runtime.atomic import atomic_local_write
from dsir.trees.embedding import Embedding
from dsir.trees.encoder import Encoder, Vectors
from dsir.trees.labels import LabelFeatures, Labeller
from dsir.trees.sentence import Sentence
from dsir.trees.templates import BUCKETS
from dsir.trees.view import ArcWeights, SentenceFeaturizer

FORMAT_VERSION = 1
KIND = "dsir trees"
PathLike = str | os.PathLike[str]
T = TypeVar("T", bound=Sized)
_BATCH_WORDS = 4000
_PROBE_TOLERANCE = 0.02  # the relative change in the probe vector at which an encoder counts as another
_DAMAGE = EOFError, LookupError, TypeError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error


@dataclass(frozen=True)
class ParserModel:
    """Everything that a parser file holds."""

    settings: dict[str, Any]  # the keywords of `Parser`
    results: dict[str, Any]  # the figures of the training
    featurizer: SentenceFeaturizer
    weights: ArcWeights
    labeller: Labeller

    def parse(self, sentences: Sequence[Sentence]) -> list[Sentence]:
        """Return a batch of sentences with their predicted heads and labels."""
        batch = self.featurizer.featurize(sentences)
        trees = batch.best_trees(self.weights, self.settings["single_root"])
        labels = iter(self.labeller.predict(LabelFeatures(batch.attributes, trees, batch.node_vectors)))
        return [
            replace(sentence, heads=heads.tolist(), labels=[next(labels) for _ in heads])
            for sentence, heads in zip(sentences, trees, strict=True)
        ]

    def save(self, path: PathLike) -> None:
        """Write the parser to `path` atomically."""
        buckets = np.flatnonzero(self.weights.table).astype(np.uint32)
        header = {
            "settings": self.settings,
            "results": self.results,
            "tagged": self.featurizer.tag_columns,
            "labels": self.labeller.names,
        }
        arrays: dict[str, Any] = {
            "buckets": buckets,
            "weights": self.weights.table[buckets],
            "matrix": self.weights.matrix,
            "label_keys": self.labeller.keys,
            "label_weights": self.labeller.weights,
            "allowed": self.labeller.allowed,
        }
        encoder = self.featurizer.encoder
        embedding = self.featurizer.embedding
        if encoder and embedding:
            header["encoder"] = {"name": encoder.name, "layer": encoder.layer}
            arrays |= {"mean": embedding.mean, "basis": embedding.basis, "probe": encoder.probe}
        with atomic_local_write(Path(path)) as file:
            np.savez_compressed(
                file, kind=KIND, format_version=FORMAT_VERSION, header=json.dumps(header), **arrays
            )

    @classmethod
    def load(cls, path: PathLike, encoder: PathLike | None) -> Self:
        """Read the parser at `path`. `encoder` is the location of its encoder, if that has moved."""
        try:
            with np.lib.npyio.NpzFile(BytesIO(Path(path).read_bytes())) as stored:
                if str(stored["kind"]) != KIND:
                    raise ValueError("another kind of file")
                check_format_version(path, int(stored["format_version"]), FORMAT_VERSION)
                header = json.loads(str(stored["header"]))
                arrays = dict(stored)
            if not all(np.isfinite(array).all() for array in arrays.values() if array.dtype.kind == "f"):
                raise ValueError("weights that are not finite")
            table = np.zeros(BUCKETS, np.float32)
            table[arrays["buckets"]] = arrays["weights"]
            model = cls(
                header["settings"],
                header["results"],
                SentenceFeaturizer(header["tagged"]),
                ArcWeights(table, arrays["matrix"]),
                Labeller(header["labels"], arrays["label_keys"], arrays["label_weights"], arrays["allowed"]),
            )
        except _DAMAGE as error:
            raise DsirError(
                f"{path} is not a parser, or is damaged. `dsir trees train` writes one."
            ) from error
        if "encoder" not in header:
            if encoder is not None:
                raise DsirError(f"{path} was trained without an encoder, so leave that option out.")
            return model
        name = os.fspath(encoder or header["encoder"]["name"])
        loaded = Encoder(name, header["encoder"]["layer"])
        _check_encoder(loaded, arrays["probe"], path)
        featurizer = SentenceFeaturizer(header["tagged"], loaded, Embedding(arrays["mean"], arrays["basis"]))
        settings = model.settings | {"encoder": name} if encoder else model.settings
        return replace(model, settings=settings, featurizer=featurizer)


def _check_encoder(encoder: Encoder, probe: Vectors, path: PathLike) -> None:
    """Raise unless `encoder` gives the probe vector that the parser at `path` stores."""
    max_distance = _PROBE_TOLERANCE * np.linalg.norm(probe)
    if encoder.probe.shape != probe.shape or np.linalg.norm(encoder.probe - probe) > max_distance:
        raise DsirError(
            f"{encoder.name} gives other vectors than the encoder that {path} was trained with. "
            "Name a copy of that one with --encoder, or train again."
        )


def is_parser_file(path: PathLike) -> bool:
    """Return whether the file at `path` is a stored parser."""
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as stored:
            return str(stored["kind"]) == KIND
    except (KeyError, ValueError, zipfile.BadZipFile, zlib.error):
        return False


def batches(sentences: Iterable[T]) -> Iterator[list[T]]:
    """Group `sentences` into batches of a few thousand words."""
    batch: list[T] = []
    words = 0
    for sentence in sentences:
        batch.append(sentence)
        words += len(sentence)
        if words >= _BATCH_WORDS:
            yield batch
            batch = []
            words = 0
    if batch:
        yield batch
