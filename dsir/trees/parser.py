"""The parser as a scikit-learn estimator."""

from collections.abc import Iterable
from typing import Self

from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from dsir.errors import DataError, plain_os_errors
from dsir.trees.attachment import attachment_scores
from dsir.trees.model import ParserModel, PathLike, batches
from dsir.trees.sentence import Sentence, SentenceError, check_tree
from dsir.trees.settings import ParserSettings
from dsir.trees.training import fit


class Parser(BaseEstimator):  # type: ignore[misc]
    """A dependency parser, trained against the worst distribution of trees with the data's feature moments.

    Args:
        solver: "marginal", "stochastic" or "game" for that objective, or the baseline, "likelihood".
        l2: Adds l2 / 2m |weights|² to m sentences' mean loss. The default is 0.2, or 0.03 for "likelihood".
        smoothing: The paper's μ, for "marginal" and "stochastic".
        single_root: Whether exactly one word of a sentence has the head 0.
        encoder: A Hugging Face model or folder, whose word vectors give bilinear features.
        layer: The encoder's layer. The default is two thirds of the way up.
        templates: Whether to use the hashed feature templates. False needs an encoder.
        steps: The most steps. The default is 1,000, or 500 for "game".
        tolerance: "marginal" and "likelihood" stop at a duality gap of this fraction of the objective.
        seed: Sets the order of the sentences.
        verbose: Whether to show progress bars.

    Attributes:
        objective_: An upper bound on the objective at the fitted weights.
        duality_gap_: The most that any weights improve on `objective_`. None for "stochastic" and "game".
        steps_: The step at which the fitted weights were reached.
        dev_uas_: UAS on `dev` in percent, or None without `dev`.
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
        """Train the parser, and return it.

        Args:
            sentences: Sentences with heads, and optionally with tags and labels.
            y: Ignored, since the sentences hold their trees.
            dev: Sentences with heads. The weights that parse them best during training are the ones kept.
        """
        settings = ParserSettings.checked(self.get_params())
        train = _checked_trees(sentences, "sentences", settings.single_root)
        dev_sentences = [] if dev is None else _checked_trees(dev, "dev")
        return self._set_model(fit(train, dev_sentences, settings, self.verbose))

    def predict(self, sentences: Iterable[Sentence]) -> list[Sentence]:
        """Return copies of `sentences` with the predicted `heads` and `labels`."""
        check_is_fitted(self)
        sentences = _checked_sentences(sentences, "sentences")
        return [parsed for batch in batches(sentences) for parsed in self._model.parse(batch)]

    def score(self, sentences: Iterable[Sentence], y: None = None) -> float:
        """Return the UAS in percent, with punctuation, on `sentences`, which need heads. `y` is ignored."""
        gold = _checked_trees(sentences, "sentences")
        return attachment_scores(zip(gold, self.predict(gold), strict=True)).uas or 0.0

    @plain_os_errors()
    def save(self, path: PathLike) -> None:
        """Write the parser to the local file `path`, for `Parser.load` and the `dsir trees` commands."""
        check_is_fitted(self)
        self._model.save(path)

    @classmethod
    @plain_os_errors()
    def load(cls, path: PathLike, *, encoder: PathLike | None = None) -> Self:
        """Return the fitted parser that a file holds.

        Args:
            path: The file that `save` or `dsir trees train` wrote.
            encoder: The location of the parser's encoder, if it has moved since training.
        """
        model = ParserModel.load(path, encoder)
        return cls(**model.settings)._set_model(model)

    def _set_model(self, model: ParserModel) -> Self:
        self._model = model
        self.objective_ = model.results["objective"]
        self.duality_gap_ = model.results["duality_gap"]
        self.steps_ = model.results["steps"]
        self.dev_uas_ = model.results["dev_uas"]
        return self


def _checked_sentences(argument: Iterable[Sentence], name: str) -> list[Sentence]:
    sentences = list(argument) if isinstance(argument, Iterable) else [argument]
    if isinstance(argument, Sentence | str) or not all(isinstance(item, Sentence) for item in sentences):
        raise DataError(f"{name} must be a list of dsir.trees.Sentence, as read_conllu gives.")
    return sentences


def _checked_trees(argument: Iterable[Sentence], name: str, single_root: bool = False) -> list[Sentence]:
    sentences = _checked_sentences(argument, name)
    if not sentences:
        raise DataError(f"{name} is empty. Give one sentence or more.")
    for index, sentence in enumerate(sentences):
        if sentence.heads is None:
            raise DataError(f"{name}[{index}] has no heads. Give the head of each word.")
        try:
            check_tree(sentence.heads, single_root)
        except SentenceError as error:
            raise DataError(f"{name}[{index}]: {error}") from None
    return sentences
