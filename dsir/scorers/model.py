"""A selection model: a fitted scorer, with what a report needs to know of its targets. And its .npz file."""

import json
import pickle
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass, field
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from dsir.errors import DsirError, check_format_version
from dsir.features.ngrams import Features
from dsir.filters.contamination import Contamination
from dsir.filters.examples import ExampleIndex
from dsir.filters.rarity import PoolCounts
from dsir.runtime.ledger import JsonObject, sparse
from dsir.scorers import QUALITY_SCORERS, SCORERS
from dsir.scorers.base import Scorer, stored_scorer
from dsir.scorers.validation import Validation
from dsir.simd.jit import Integers
from dsir.stores.url import AnyPath

FORMAT_VERSION = 4
COMPAT = "compat"  # the array in which `dsir.compat` stores an object, with or without a model
STORED_NGRAMS = 50  # for `dsir explain`, of those that raise a score and of those that lower it
NO_NGRAMS = Features(ngrams=1, buckets=1)  # those of a model that does not go by dsir's n-grams
# The stored names of the fields of `TargetSummary` and of `Features`, in their order.
_TARGET_KEYS = ("name", "share", "documents", "tokens", "skipped", "in_sample", "skipped_lines")
_FEATURES_KEYS = ("kind", "ngrams", "buckets", "seed")
_RESERVED_NAMES = (
    "format_version",
    "header",
    "target_counts",
    "pool_counts",
    "heldout_counts",
    "target_digests",
    "pool_words",
    "pool_runs",
)


@dataclass(frozen=True)
class TargetSummary:
    """A target that the scorer gives a score for. A quality signal counts as one target."""

    name: str
    share: float  # of the budget, relative to the other targets' shares
    documents: int
    tokens: int
    skipped: int  # bad records
    in_sample: bool  # nothing was held out, so the report measures by the text that was fitted
    skipped_lines: list[JsonObject] = field(default_factory=list)

    @classmethod
    def named(cls, name: str) -> "TargetSummary":
        """Return the target of a signal that is fitted on no text."""
        return cls(name, share=1.0, documents=0, tokens=0, skipped=0, in_sample=False)

    def stored(self) -> JsonObject:
        """Return the target as a model file stores it."""
        return dict(zip(_TARGET_KEYS, astuple(self), strict=True))

    def for_manifest(self) -> JsonObject:
        """Return the target as a manifest stores it."""
        stored = self.stored()
        return {key: stored[key] for key in ("name", "share", "skipped", "skipped_lines")}


def budget_shares(targets: Sequence[TargetSummary]) -> list[float]:
    """Return the targets' shares of the budget, scaled to add up to 1."""
    total = sum(target.share for target in targets)
    return [target.share / total for target in targets]


@dataclass(frozen=True)
class HeldoutCounts:
    """The n-gram counts that a report measures a selection by, from one --target or --heldout."""

    name: str
    target: int | None  # the index of the target that the text is from; None for --heldout
    tokens: int
    # The counts under `kl_features`, by group of rows. Row 0 has group * buckets + bucket, and row 1 the
    # count.
    grouped_counts: Integers
    paper_counts: Integers  # of the whole text, for the DSIR paper's figure


@dataclass(frozen=True, kw_only=True)
class SelectionModel:
    """What `dsir fit` writes."""

    scorer: Scorer
    features: Features  # of `target_counts` and `pool_counts`
    targets: tuple[TargetSummary, ...]
    target_counts: Integers
    pool_counts: Integers
    kl_features: Features  # of `heldout`
    heldout: tuple[HeldoutCounts, ...]
    target_digests: Integers  # the first 64 bits of the digest of each target or held-out row, sorted
    fitted_on: str = ""  # a digest of the inputs and settings
    pool_skipped: int = 0  # bad records in the part of the pool that was counted
    min_tokens: int = 0
    temperature: float = 1.0
    chunk: int | None = None
    budget_share: float | None = None  # of the pool, if the scorer depends on the budget
    filter_flags: list[str] = field(default_factory=list)  # those in use, if the scorer depends on the budget
    # For each target, as `Scorer.top_ngrams` gives.
    top_ngrams: list[JsonObject] = field(default_factory=list)
    examples: tuple[ExampleIndex, ...] = ()  # of the targets, --heldout and --exclude
    # What the examples' words were weighed by. None if `examples` lacks the targets', as before format 3.
    pool_words: PoolCounts | None = None
    takes_top: bool = False  # whether the draw has no noise, even without --top-k
    validation: Validation | None = None  # of a fit to labels

    @classmethod
    def of_quality(
        cls, scorer: Scorer, target: TargetSummary, features: Features = NO_NGRAMS
    ) -> "SelectionModel":
        """Return the model of a quality signal. It has no counts, since KL reduction does not judge it."""
        return cls(
            scorer=scorer,
            features=features,
            targets=(target,),
            target_counts=features.zeros()[None],
            pool_counts=features.zeros(),
            kl_features=NO_NGRAMS,
            heldout=(),
            target_digests=np.empty(0, np.int64),
            pool_words=PoolCounts.unknown(),
            takes_top=True,
        )

    @property
    def is_quality(self) -> bool:
        return self.scorer.name in QUALITY_SCORERS

    def contamination(self, decontaminate: bool) -> Contamination:
        """Return the examples that a selection by this model is checked against."""
        return Contamination(self.examples, decontaminate, None if self.pool_words else self.target_digests)

    def save(self, file: BinaryIO, **other_arrays: Any) -> None:
        """Write the model to an open file, as an .npz."""
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in (self.arrays() | other_arrays).items():
                member = zipfile.ZipInfo(f"{name}.npy")
                # These may be large, and hardly compress.
                is_large = name.startswith(("examples_", "fasttext_weights"))
                member.compress_type = zipfile.ZIP_STORED if is_large else zipfile.ZIP_DEFLATED
                with archive.open(member, "w", force_zip64=True) as opened:
                    np.save(opened, array, allow_pickle=False)

    def arrays(self) -> dict[str, NDArray[Any]]:
        """Return the arrays of the model's file, under the format's names and not the fields'."""
        header: JsonObject = {
            "method": self.scorer.name,
            "features": dict(zip(_FEATURES_KEYS, astuple(self.features), strict=True)),
            "min_tokens": self.min_tokens,
            "targets": [target.stored() for target in self.targets],
            "pool_skipped": self.pool_skipped,
            "judge": dict(zip(_FEATURES_KEYS, astuple(self.kl_features), strict=True)),
            "fitted_on": self.fitted_on,
            "yardsticks": [{"name": h.name, "target": h.target, "tokens": h.tokens} for h in self.heldout],
            "temperature": self.temperature,
            "chunk": self.chunk,
            "usual_novelty": None,  # the format has this key even if the scorer does not
            "budget_share": self.budget_share,
            "filters": self.filter_flags,
            "ngrams": self.top_ngrams,
        }
        arrays: dict[str, Any] = {}
        self._add_examples(header, arrays)
        if self.is_quality:
            header |= {"takes_top": self.takes_top, "validation": None}
        if self.validation:
            header["validation"], of_validation = self.validation.stored()
            arrays |= {f"validation_{name}": array for name, array in of_validation.items()}
        for name, value in self.scorer.stored().items():
            if name in _RESERVED_NAMES or name in arrays or (name in header and name != "usual_novelty"):
                raise ValueError(f"the {self.scorer.name} scorer stores {name!r}, which the model file uses")
            destination = arrays if isinstance(value, np.ndarray) else header
            destination[name] = value
        totals = np.zeros((len(self.targets), self.kl_features.buckets), np.int64)
        arrays |= {"target_counts": self.target_counts, "pool_counts": self.pool_counts}
        arrays |= {"heldout_counts": totals, "target_digests": self.target_digests}
        for k, heldout in enumerate(self.heldout):
            arrays |= {f"groups_{k}": heldout.grouped_counts, f"paper_counts_{k}": heldout.paper_counts}
            if heldout.target is not None:
                indices, counts = heldout.grouped_counts
                np.add.at(totals[heldout.target], indices % self.kl_features.buckets, counts)
        # A file records each array's memory order, which must not depend on whether the model was loaded.
        arrays = {"format_version": FORMAT_VERSION, "header": json.dumps(header), **arrays}
        return {name: np.asarray(array, order="C") for name, array in arrays.items()}

    def _add_examples(self, header: JsonObject, arrays: dict[str, Any]) -> None:
        header["examples"] = []
        for k, index in enumerate(self.examples):
            index_header, index_arrays = index.stored()
            header["examples"].append(index_header)
            arrays |= {f"examples_{k}_{name}": array for name, array in index_arrays.items()}
        header["sampled"] = None
        if self.pool_words:
            header["sampled"] = {"rows": self.pool_words.rows, "words": self.pool_words.total_words}
            arrays |= {"pool_words": self.pool_words.words, "pool_runs": self.pool_words.common_runs}

    @classmethod
    def load(cls, path: AnyPath) -> "SelectionModel":
        """Read a model file of any format version."""
        with opened_model(path) as file:
            return cls.read(file, str(path))

    @classmethod
    def read(cls, file: BinaryIO, name: str) -> "SelectionModel":
        """Read a model from a file that `opened_model` opened. `name` is for messages."""
        with np.load(file, allow_pickle=False) as stored:
            return cls.from_arrays(stored, name)

    @classmethod
    def from_arrays(cls, stored: Mapping[str, NDArray[Any]], name: str) -> "SelectionModel":
        """Rebuild a model from the arrays of its file, in any format version."""
        version = int(stored["format_version"])
        check_format_version(name, version, FORMAT_VERSION)
        if "header" not in stored and COMPAT in stored:
            raise DsirError(
                f"{name} has no table that dsir can score by: it was saved before a fit, or with a "
                "tokenizer or methods of a script's own. That script's class can load it."
            )
        values = {name: np.ascontiguousarray(array) for name, array in stored.items()}
        values |= json.loads(str(stored["header"]))
        if version == 1:
            _upgrade_version_1(values)
        return cls._from_stored(values, name)

    @classmethod
    def _from_stored(cls, values: JsonObject, name: str) -> "SelectionModel":
        if values["method"] not in SCORERS | QUALITY_SCORERS:
            raise DsirError(
                f"{name} uses --method {values['method']}, which this dsir lacks. Upgrade to use it."
            )
        for key in ("features", "judge"):
            values[key] = Features(*(values[key][part] for part in _FEATURES_KEYS))
        targets = tuple(
            TargetSummary(*(t[key] for key in _TARGET_KEYS if key in t)) for t in values["targets"]
        )
        if not targets or values["heldout_counts"].shape != (len(targets), values["judge"].buckets):
            raise ValueError("the header and the arrays disagree")
        heldout = tuple(
            HeldoutCounts(
                h["name"], h["target"], h["tokens"], values[f"groups_{k}"], values[f"paper_counts_{k}"]
            )
            for k, h in enumerate(values["yardsticks"])
        )
        pool_words = None
        if sampled := values.get("sampled"):
            pool_words = PoolCounts(
                sampled["rows"], sampled["words"], values["pool_words"], values["pool_runs"]
            )
        validation = None
        if values.get("validation"):
            validation = Validation.from_stored(values["validation"], _with_prefix("validation_", values))
        return cls(
            scorer=stored_scorer(values["method"], values),
            features=values["features"],
            targets=targets,
            target_counts=values["target_counts"],
            pool_counts=values["pool_counts"],
            kl_features=values["judge"],
            heldout=heldout,
            target_digests=values["target_digests"],
            fitted_on=values["fitted_on"],
            pool_skipped=values["pool_skipped"],
            min_tokens=values["min_tokens"],
            temperature=values.get("temperature", 1.0),
            chunk=values.get("chunk"),
            budget_share=values.get("budget_share"),
            filter_flags=values.get("filters", []),
            top_ngrams=values.get("ngrams", []),
            examples=tuple(_stored_examples(values)),
            pool_words=pool_words,
            takes_top=values.get("takes_top", False),
            validation=validation,
        )


@contextmanager
def opened_model(path: AnyPath) -> Iterator[BinaryIO]:
    """Open a model file, and turn the errors of reading a damaged one into a plain message."""
    try:
        with path.open("rb") as file:
            if file.read(1) == pickle.PROTO:
                raise DsirError(
                    f"{path} is a pickle, as data-selection saves them. dsir opens none, because opening one "
                    "runs any code that is in it.\nFit again, and save or `dsir fit` will write a dsir model."
                )
            file.seek(0)
            yield file
    except (EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise DsirError(f"{path} is not a dsir model, or is damaged. `dsir fit` writes one.") from error


def _stored_examples(values: JsonObject) -> Iterator[ExampleIndex]:
    for k, header in enumerate(values.get("examples", ())):
        yield ExampleIndex.from_stored(header, _with_prefix(f"examples_{k}_", values))


def _with_prefix(prefix: str, values: JsonObject) -> JsonObject:
    """Return the values whose names begin with `prefix`, under the rest of their names."""
    return {name.removeprefix(prefix): array for name, array in values.items() if name.startswith(prefix)}


def _upgrade_version_1(values: JsonObject) -> None:
    """Add what version 2 has. Version 1 kept only each target's total counts, which become one group."""
    values["yardsticks"] = []
    values["target_digests"] = np.empty(0, np.int64)
    for k, target in enumerate(values["targets"]):
        values["yardsticks"].append({"name": target["name"], "target": k, "tokens": target["tokens"]})
        values[f"groups_{k}"] = sparse(values["heldout_counts"][k])
        values[f"paper_counts_{k}"] = values["target_counts"][k]
