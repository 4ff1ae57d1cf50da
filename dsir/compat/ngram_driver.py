"""The driver of hashed n-grams, which leaves to the kernels whatever a script has not overridden."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from dsir.compat import fitting, weighing
from dsir.compat.cache import Array, Folders, Stamp
from dsir.compat.drawing import Mask
from dsir.compat.driver import Driver, is_stock
from dsir.compat.examples import Strand
from dsir.compat.hashing import Hashing, wordpunct
from dsir.compat.weighing import Table
from dsir.errors import DsirError
from dsir.runtime.ledger import digest
from dsir.scorers.dsir import DsirScorer, shares_of
from dsir.scorers.model import SelectionModel
from dsir.simd.jit import Floats
from dsir.stores.url import AnyPath

if TYPE_CHECKING:
    from dsir.compat.hashed_ngram_dsir import HashedNgramDSIR


class NgramDriver(Driver):
    script: "HashedNgramDSIR"

    @property
    def hashing(self) -> Hashing:
        return Hashing.of(self.script.ngrams, self.script.num_buckets, self.script.tokenizer)

    @property
    def log_diff(self) -> Floats:
        if self.script.log_diff is None:
            raise DsirError("There is no estimator yet. Call fit_importance_estimator() or load() first.")
        return np.asarray(self.script.log_diff, float)

    def weigh_all(self, strands: Sequence[Strand], out: Folders) -> None:
        if not (table := self._table(self.script.get_perexample_metadata)):
            super().weigh_all(strands, out)
        elif strands[0].input.texts_in:
            weighing.by_pipeline(table, strands, out, self.cache.work, self.script.num_proc)
        else:
            weighing.by_batch(table, strands, out, self.script.num_proc)

    def stamp(self, strands: Sequence[Strand]) -> Stamp:
        script, hashing, stamp = self.script, self.hashing, super().stamp(strands)
        settings = hashing.ngrams, hashing.buckets, hashing.tokenizer is wordpunct
        stamp = replace(stamp, recipe=digest(stamp.recipe, settings, float(script.target_laplace_smoothing)))
        if script.log_diff is None:
            return stamp
        stock = bool(self._table(script.get_perexample_metadata) and strands[0].input.texts_in)
        return replace(stamp, estimator=self._estimator(), stock=stock)

    def filtered(self, metadata: Iterator[Array]) -> Mask:
        if is_stock(passes := self.script.perexample_metadata_filter):  # which looks at one example at a time
            return np.concatenate([passes(its) for its in metadata])
        return super().filtered(metadata)

    def model(self) -> SelectionModel | None:
        fit = self.script._dsir_fit
        if fit is None or self.script.log_diff is None or not (table := self._table()):
            return None
        counts = fit.target_counts if isinstance(fit, SelectionModel) else [its.counts for its in fit.targets]
        shares = self.proportions()
        if not (
            np.shape(counts) == table.tables.shape
            and len(shares) == len(counts)
            and np.isfinite(table.tables).all()
        ):
            return None  # the script has put something else in the fit's place
        model = (
            fit if isinstance(fit, SelectionModel) else fitting.model_of(table.features, fit, table.tables)
        )
        targets = tuple(replace(its, share=share) for its, share in zip(model.targets, shares, strict=True))
        least = max(math.ceil(self.script.min_example_length), 0)
        return replace(
            model,
            features=table.features,
            scorer=DsirScorer(table.features, table.tables),
            targets=targets,
            min_tokens=least,
        )

    def attributes_of(self, model: SelectionModel, path: AnyPath) -> dict[str, Any]:
        if (
            not isinstance(model.scorer, DsirScorer)
            or model.features.kind != "reference"
            or model.chunk
            or model.temperature != 1
        ):
            raise DsirError(
                f"{path} does not score as this class does. Use it with dsir.select or dsir.Model, or fit "
                "one with `--features reference` and no --method, --chunk or --temperature."
            )
        separate = len(model.targets) > 1
        which, shares = slice(None) if separate else 0, np.array([its.share for its in model.targets])
        return {
            "ngrams": model.features.ngrams,
            "num_buckets": model.features.buckets,
            "tokenizer": wordpunct,
            "min_example_length": model.min_tokens,
            "separate_targets": separate,
            "target_proportions": shares_of(shares) if separate else None,
            "raw_probs": shares_of(model.pool_counts),
            "target_probs": shares_of(model.target_counts[which]),
            "log_diff": model.scorer.tables[which],
        }

    def _estimator(self) -> str:
        return digest(
            self.hashing.ngrams, self.log_diff.shape, hashlib.sha256(self.log_diff.tobytes()).hexdigest()
        )

    def _table(self, *others: Any) -> Table | None:
        """The estimator, if the kernel can stand for the methods that apply it, and for any `others`."""
        script, hashing = self.script, self.hashing
        if not (hashing.features and is_stock(script.featurizer, script.importance_estimator, *others)):
            return None
        if (table := self.log_diff).ndim not in (1, 2) or table.shape[-1] != hashing.buckets:
            raise DsirError(f"log_diff's shape is {table.shape}, for {hashing.buckets} buckets. Fit again.")
        return Table(hashing, hashing.features, table, self._estimator())
