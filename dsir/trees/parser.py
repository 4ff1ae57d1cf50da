"""The estimator."""

from collections.abc import Iterable
from typing import Self

from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from dsir.errors import DataError, plain_os_errors
from dsir.trees.attachment import evaluation
from dsir.trees.model import Model, PathLike, batches
from dsir.trees.sentence import Flaw, Sentence, check_tree
from dsir.trees.settings import Settings
from dsir.trees.training import fit


class Parser(BaseEstimator):  # type: ignore[misc]
    """A dependency parser, trained against the worst distribution of trees with the data's feature moments.

    `solver` is "marginal", "stochastic" or "game" for that objective, or "likelihood" for the matrix-tree
    baseline. The penalty on m sentences' mean loss is `l2` / 2m times the squared weights. `encoder` names a
    Hugging Face model, whose vectors at `layer` give bilinear features. Each solver has its own `l2` and
    `steps` by default.

    `fit` sets `objective_`, `duality_gap_` (None for "stochastic" and "game"), `steps_` and `dev_uas_`.
    """

    def __init__(
        self,
        solver: str = "marginal",
        *,
        l2: float | None = None,
        smoothing: float = 0.0,
        single_root: bool = True,
        encoder: PathLike | None = None,
        layer: int | None = None,
        templates: bool = True,
        steps: int | None = None,
        tolerance: float = 0.05,
        seed: int = 0,
        verbose: bool = False,
    ) -> None:
        self.solver = solver
        self.l2 = l2
        self.smoothing = smoothing
        self.single_root = single_root
        self.encoder = encoder
        self.layer = layer
        self.templates = templates
        self.steps = steps
        self.tolerance = tolerance
        self.seed = seed
        self.verbose = verbose

    def fit(
        self, sentences: Iterable[Sentence], y: None = None, *, dev: Iterable[Sentence] | None = None
    ) -> Self:
        """With `dev`, keep the weights, of those along the way, that parse it best."""
        settings = Settings.checked(self.get_params())
        trees = _trees(sentences, "sentences", settings.single_root)
        return self._take(fit(trees, [] if dev is None else _trees(dev, "dev"), settings, self.verbose))

    def predict(self, sentences: Iterable[Sentence]) -> list[Sentence]:
        """The same sentences, with this parser's `heads` and `labels`."""
        check_is_fitted(self)
        return [its for batch in batches(_listed(sentences, "sentences")) for its in self._model.parse(batch)]

    def score(self, sentences: Iterable[Sentence], y: None = None) -> float:
        """UAS in percent, with punctuation."""
        gold = _trees(sentences, "sentences")
        return evaluation(zip(gold, self.predict(gold), strict=True)).uas or 0.0

    @plain_os_errors()
    def save(self, path: PathLike) -> None:
        check_is_fitted(self)
        self._model.save(path)

    @classmethod
    @plain_os_errors()
    def load(cls, path: PathLike, *, encoder: PathLike | None = None) -> Self:
        """`encoder` is where the parser's encoder now is, if it has moved."""
        model = Model.load(path, encoder)
        return cls(**model.settings)._take(model)

    def _take(self, model: Model) -> Self:
        self._model, results = model, model.results
        self.objective_, self.duality_gap_ = results["objective"], results["duality_gap"]
        self.steps_, self.dev_uas_ = results["steps"], results["dev_uas"]
        return self


def _listed(given: Iterable[Sentence], name: str) -> list[Sentence]:
    sentences = list(given) if isinstance(given, Iterable) else [given]
    if isinstance(given, Sentence | str) or not all(isinstance(its, Sentence) for its in sentences):
        raise DataError(f"{name} must be a list of dsir.trees.Sentence, as read_conllu gives.")
    return sentences


def _trees(given: Iterable[Sentence], name: str, single_root: bool = False) -> list[Sentence]:
    sentences = _listed(given, name)
    if not sentences:
        raise DataError(f"{name} is empty. Give one sentence or more.")
    for k, sentence in enumerate(sentences):
        if sentence.heads is None:
            raise DataError(f"{name}[{k}] has no heads. Give the head of each word.")
        try:
            check_tree(sentence.heads, single_root)
        except Flaw as flaw:
            raise DataError(f"{name}[{k}]: {flaw}") from None
    return sentences
