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
from dsir.trees.labels import Forest, Labeller
from dsir.trees.sentence import Sentence
from dsir.trees.templates import BUCKETS
from dsir.trees.view import View, Weights

FORMAT_VERSION = 1
KIND = "dsir trees"
PathLike = str | os.PathLike[str]
T = TypeVar("T", bound=Sized)
_BATCH_WORDS = 4000


@dataclass(frozen=True)
class Model:
    settings: dict[str, Any]  # the estimator's
    results: dict[str, Any]  # of the training
    view: View
    weights: Weights
    labeller: Labeller

    def parse(self, sentences: Sequence[Sentence]) -> list[Sentence]:
        """One batch."""
        seen = self.view.see(sentences)
        heads = seen.heads(self.weights, self.settings["single_root"])
        labels = iter(self.labeller.predict(Forest(seen.attributes, heads, seen.nodes)))
        return [
            replace(sentence, heads=its.tolist(), labels=[next(labels) for _ in its])
            for sentence, its in zip(sentences, heads, strict=True)
        ]

    def save(self, path: PathLike) -> None:
        (table, matrix), view, labeller = self.weights, self.view, self.labeller
        buckets = np.flatnonzero(table).astype(np.uint32)
        header = {"settings": self.settings, "results": self.results, "tagged": view.tagged}
        header |= {"labels": labeller.names}
        arrays: dict[str, Any] = {"buckets": buckets, "weights": table[buckets], "matrix": matrix}
        arrays |= {
            "label_keys": labeller.keys,
            "label_weights": labeller.weights,
            "allowed": labeller.allowed,
        }
        if view.encoder and view.embedding:
            header["encoder"] = {"name": view.encoder.name, "layer": view.encoder.layer}
            arrays |= vars(view.embedding) | {"probe": view.encoder.probe}
        with atomic_local_write(Path(path)) as file:
            np.savez_compressed(
                file, kind=KIND, format_version=FORMAT_VERSION, header=json.dumps(header), **arrays
            )

    @classmethod
    def load(cls, path: PathLike, encoder: PathLike | None) -> Self:
        """`encoder` is where the model's encoder now is."""
        try:
            with np.lib.npyio.NpzFile(BytesIO(Path(path).read_bytes())) as stored:
                if str(stored["kind"]) != KIND:
                    raise ValueError("another kind of file")
                check_format_version(path, int(stored["format_version"]), FORMAT_VERSION)
                header, arrays = json.loads(str(stored["header"])), dict(stored)
            table = np.zeros(BUCKETS, np.float32)
            table[arrays["buckets"]] = arrays["weights"]
            labeller = Labeller(
                header["labels"], arrays["label_keys"], arrays["label_weights"], arrays["allowed"]
            )
            if not all(np.isfinite(its).all() for its in arrays.values() if its.dtype.kind == "f"):
                raise ValueError("weights that are no numbers")
            view, weights = View(header["tagged"]), Weights(table, arrays["matrix"])
            model = cls(header["settings"], header["results"], view, weights, labeller)
        except (
            EOFError,
            LookupError,
            TypeError,
            ValueError,
            RuntimeError,
            zipfile.BadZipFile,
            zlib.error,
        ) as error:
            raise DsirError(
                f"{path} is not a parser, or is damaged. `dsir trees train` writes one."
            ) from error
        if "encoder" in header:
            found = _encoder(
                path, encoder or header["encoder"]["name"], header["encoder"]["layer"], arrays["probe"]
            )
            view = View(view.tagged, found, Embedding(arrays["mean"], arrays["basis"]))
            moved = {"encoder": os.fspath(encoder)} if encoder else {}
            return replace(model, settings=model.settings | moved, view=view)
        if encoder is not None:
            raise DsirError(f"{path} was trained without an encoder, so leave that option out.")
        return model


def is_model(path: PathLike) -> bool:
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as stored:
            return str(stored["kind"]) == KIND
    except (KeyError, ValueError, zipfile.BadZipFile, zlib.error):
        return False


def _encoder(path: PathLike, name: PathLike, layer: int, probe: Vectors) -> Encoder:
    encoder = Encoder(os.fspath(name), layer)
    if encoder.probe.shape != probe.shape or np.linalg.norm(encoder.probe - probe) > 0.02 * np.linalg.norm(
        probe
    ):
        raise DsirError(
            f"{encoder.name} gives other vectors than the encoder that {path} was trained with. "
            "Name a copy of that one with --encoder, or train again."
        )
    return encoder


def batches(sentences: Iterable[T]) -> Iterator[list[T]]:
    """Of some thousand words each."""
    batch: list[T] = []
    words = 0
    for sentence in sentences:
        batch.append(sentence)
        words += len(sentence)
        if words >= _BATCH_WORDS:
            yield batch
            batch, words = [], 0
    if batch:
        yield batch
