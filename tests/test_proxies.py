"""The proxies, the text that is drawn for them, and the loop that trains them."""

import math
from collections import Counter

import numpy as np
import pytest
from helpers import POOL, texts_in
from hypothesis import given
from hypothesis import strategies as st

from dsir.features.subwords import BytePairs
from dsir.proxies.ngram import DISCOUNT, STRENGTH, NgramProxy
from dsir.proxies.repetition import Repetition
from dsir.proxies.training import ProxyObjective, ProxySpec, bits_per_byte, block_losses, mean_excess, train
from dsir.proxies.windows import FOLDS, PADDING, BatchSampler, Windows
from dsir.robust.rules import DoReMi, GroupDro

SPEC = ProxySpec(steps=40, batch=8, context=16, epochs=4, layers=1, width=32, learning_rate=0.02)
LETTERS = 5


class Letters:
    size = LETTERS

    def encode(self, text):
        return np.array(["abcde".index(letter) for letter in text], np.int32)


class MemoryCheckpointer:
    def __init__(self, save_at=None, state=None):
        self.steps = 0
        self.save_at = save_at
        self.state = state

    def load(self):
        return self.state

    def advance(self, steps):
        self.steps += steps
        return self.steps == self.save_at

    def save(self, state):
        self.state = {name: array.copy() for name, array in state.items()}


@pytest.fixture(params=["ngram", "transformer"])
def new_proxy(request):
    if request.param == "ngram":
        return lambda: NgramProxy(LETTERS, SPEC.tokens)
    torch = pytest.importorskip("torch")
    from dsir.proxies.transformer import TransformerProxy

    return lambda: TransformerProxy(SPEC, LETTERS, 0, torch.device("cpu"))


def windows(*texts):
    return Windows.of(texts, Letters(), SPEC.context)


def coin(heads, length=8000, seed=0):
    return "".join(np.random.default_rng(seed).choice(["a", "b"], length, p=[heads, 1 - heads]))


@pytest.fixture(scope="module")
def byte_pairs():
    pairs = BytePairs([" ".join(texts_in(POOL)[::9]), "éé 数据 " * 50])
    spelled = [bytes([byte]) for byte in range(256)]
    for _, left, right in sorted((pairs._merged[a, b], a, b) for a, b in np.argwhere(pairs._merged)):
        spelled.append(spelled[left] + spelled[right])
    return pairs, spelled


@given(st.lists(st.text() | st.sampled_from([" the", " shall", "é", "数据", "  "])).map("".join))
def test_byte_pairs_lose_nothing(byte_pairs, text):
    pairs, spelled = byte_pairs
    assert b"".join(spelled[token] for token in pairs.encode(text)) == text.encode()


def test_byte_pairs_shorten_text_that_they_have_not_seen(byte_pairs):
    text = " ".join(texts_in(POOL)[1::99])
    assert len(byte_pairs[0].encode(text)) < len(text) / 3


@given(st.lists(st.text("abcde", min_size=1, max_size=90), min_size=1, max_size=3))
def test_every_token_is_predicted_once(texts):
    for text, rows in zip(texts, windows(*texts).by_text(), strict=True):
        assert rows[:, 1:][rows[:, 1:] != PADDING].tolist() == Letters().encode(text).tolist()


def test_folds_are_apart_from_their_rest_and_cover_the_text():
    whole = Windows(np.arange(40)[:, None], np.array([25, 15]), np.ones(2))
    folds = [whole.fold(k) for k in range(FOLDS)]
    assert sorted(row for part, _ in folds for row in part.tokens[:, 0]) == list(range(40))
    assert all(sorted([*part.tokens[:, 0], *rest.tokens[:, 0]]) == list(range(40)) for part, rest in folds)


def test_a_sampler_keeps_the_shares_and_draws_each_window_once_an_epoch():
    sampler = BatchSampler(
        Windows(np.arange(60).repeat(2).reshape(-1, 2), np.array([10, 50]), np.ones(2)), 8, [0], 2
    )
    batches = [sampler.draw(np.array([0.3, 0.7])) for _ in range(20)]
    assert {int((domains == 0).sum()) for _, domains, _ in batches} == {2, 3}
    drawn = Counter(np.concatenate([tokens[:, 1] for tokens, _, _ in batches]).tolist())
    assert drawn == dict.fromkeys(range(60), 2) | {PADDING: 40}


def drawn_with(repetition, shares, batches):
    """Each domain's drawn windows, in order, and their weights. The domains have 1,000 windows each."""
    text = Windows(np.arange(2000).repeat(2).reshape(-1, 2), np.array([1000, 1000]), np.ones(2))
    sampler = BatchSampler(text, 10, [0], 1, repetition)
    tokens, domains, weights = map(
        np.concatenate, zip(*(sampler.draw(shares) for _ in range(batches)), strict=True)
    )
    return [(tokens[domains == k, 1], weights[domains == k]) for k in range(2)]


def test_a_network_reads_a_shrunken_text_as_often_as_the_real_run_would():
    (small, weights), (large, _) = drawn_with(
        Repetition(np.array([20.0, 5000.0]), 0), np.array([0.5, 0.5]), 24
    )
    assert list(Counter(small.tolist()).values()) == [6] * 20
    assert (len(set(large.tolist())), set(weights.tolist())) == (120, {1})


@given(st.integers(5, 60), st.integers(1, 16))
def test_a_count_model_gets_the_fresh_text_that_its_epochs_are_worth(size, epochs):
    batches = math.ceil(size * epochs / 10)
    (windows, weights), _ = drawn_with(Repetition(np.array([size, 1.0]), 15), np.array([1, 0]), batches)
    epochs = 10 * batches / size
    worth = size * (1 + 15 * (1 - math.exp(-(epochs - 1) / 15)))  # Muennighoff et al. 2023, equation 5
    firsts = np.unique(windows, return_index=True)[1]
    assert len(firsts) == pytest.approx(worth, abs=1)
    assert (weights[firsts] == 1).all()
    assert all(1 < weight <= epochs for weight in np.delete(weights, firsts))


def test_a_small_domains_repeats_count_for_little_in_a_run_of_mostly_fresh_text():
    (_, weights), _ = drawn_with(Repetition(np.array([5.0, 5000.0]), 15), np.array([0.1, 0.9]), 100)
    assert weights.max() == pytest.approx(1000 / 905, abs=0.005)


@given(st.integers(1, 5000), st.integers(1, 3000))
def test_a_shortened_run_is_within_its_text_and_uses_most_of_it(steps, windows):
    spec = ProxySpec(steps, 80, 64, 1).shortened(windows)
    assert spec.windows <= windows
    assert spec.steps <= steps
    assert spec.steps == steps or spec.windows > 0.96 * windows


@given(st.lists(st.text("abcde", min_size=1, max_size=700), min_size=1, max_size=3))
def test_the_mean_of_a_texts_blocks_is_its_loss(texts):
    proxy = NgramProxy(LETTERS, 10_000)
    proxy.step(windows(coin(0.7, 300)).tokens, np.ones(19), 0)
    by_hand = [proxy.losses(windows(text).tokens).sum() / math.log(2) / len(text) for text in texts]
    assert block_losses(proxy, windows(*texts)).mean(axis=1) == pytest.approx(by_hand)


def kneser_ney(rows, context, token):
    """From the textbook's counts: of occurrences at the top order, and of distinct extensions below it."""
    grams = [tuple(row[max(at - 2, 0) : at + 1]) for row in rows for at in range(1, len(row))]
    counts = {3: Counter(gram for gram in grams if len(gram) == 3)}
    counts[2] = Counter(gram for gram in grams if len(gram) == 2) + Counter(gram[1:] for gram in counts[3])
    counts[1] = Counter(gram[1:] for gram in counts[2])
    chance = 1 / LETTERS
    for n in (1, 2, 3):
        after = {gram[-1]: count for gram, count in counts[n].items() if gram[:-1] == context[3 - n :]}
        kept = max(after.get(token, 0) - DISCOUNT, 0)
        chance = (kept + (DISCOUNT * len(after) + STRENGTH) * chance) / (sum(after.values()) + STRENGTH)
    return chance


letter = st.integers(0, LETTERS - 1)
some_rows = st.lists(st.lists(letter, min_size=6, max_size=6), min_size=1, max_size=8)


def chances_after(context, rows, weights):
    model = NgramProxy(LETTERS, 5 * len(rows))
    model.step(np.array(rows, np.int32), np.array(weights[: len(rows)]), 0)
    return np.exp(-model.losses(np.array([[*context, token] for token in range(LETTERS)], np.int32))[:, -1])


@given(some_rows, st.tuples(letter, letter))
def test_with_equal_weights_the_count_model_is_kneser_and_neys(rows, context):
    wanted = [kneser_ney(rows, context, token) for token in range(LETTERS)]
    assert chances_after(context, rows, [1.0] * 8) == pytest.approx(wanted, rel=1e-5)


@given(some_rows, st.tuples(letter, letter), st.lists(st.floats(0, 12, width=32), min_size=8, max_size=8))
def test_with_any_weights_its_chances_add_up_to_one(rows, context, weights):
    assert chances_after(context, rows, weights).sum() == pytest.approx(1, abs=1e-5)


def test_a_proxy_learns_a_source_down_to_its_entropy(new_proxy):
    proxy = new_proxy()
    train(proxy, ProxyObjective(np.ones(1)), windows(coin(0.9)), SPEC, (0,), MemoryCheckpointer())
    entropy = -0.9 * math.log2(0.9) - 0.1 * math.log2(0.1)
    assert bits_per_byte(proxy, windows(coin(0.9, 30_001, seed=1))) == pytest.approx([entropy], abs=0.03)


@pytest.mark.parametrize("share", [0.2, 0.8])
def test_a_proxy_learns_from_each_window_by_its_weight(new_proxy, share):
    """After the same start, one window goes on with b and the other with c."""
    proxy = new_proxy()
    rows = np.array([[0] * 16 + [1], [0] * 16 + [2]], np.int32)
    rows[:, -2] = 4
    for step in range(150):
        proxy.step(rows, np.array([2 * share, 2 - 2 * share]), (step + 0.5) / 150)
    assert np.exp(-proxy.losses(rows)[:, -1]) == pytest.approx([share, 1 - share], abs=0.03)


def test_a_loss_depends_on_no_later_token_and_padding_has_none(new_proxy):
    proxy = new_proxy()
    rows = windows(coin(0.5)).tokens[:4].copy()
    proxy.step(rows, np.ones(4), 0.5)
    whole = proxy.losses(rows)
    rows[:, 9:] = PADDING
    assert proxy.losses(rows) == pytest.approx(whole * (np.arange(16) < 8), abs=1e-5)


def test_a_run_goes_on_from_its_checkpoint_exactly(new_proxy):
    text = windows(coin(0.9), coin(0.5))

    def run(checkpointer):
        proxy = new_proxy()
        validation, rest = text.fold(0)
        objective = ProxyObjective(np.full(2, 0.5), GroupDro(np.ones(2), 0.1), validation=validation)
        trajectory = train(proxy, objective, rest, SPEC, (0,), checkpointer)
        return trajectory.tolist(), proxy.losses(text.tokens).tolist()

    first = MemoryCheckpointer(save_at=25)
    assert run(first) == run(MemoryCheckpointer(state=first.state))
    assert len(first.state["rule_inputs"]) == 25


@pytest.mark.parametrize(("clip", "wanted"), [(None, [-0.5, 1]), ("mean", [0, 1]), ("token", [0.5, 1])])
def test_excess_is_clipped_where_asked_and_averaged_over_tokens(clip, wanted):
    class Fixed:
        def losses(self, rows):
            return np.array([[3.0, 0], [3, 0]])

    rows, baseline = np.array([[0, 1, 1], [0, 1, PADDING]]), np.array([[2.0, 2], [2, 0]])
    objective = ProxyObjective(np.ones(3) / 3, DoReMi(3, 9), lambda *_: baseline, clip)
    assert mean_excess(Fixed(), objective, rows, np.arange(2)) == pytest.approx(
        [*wanted, np.nan], nan_ok=True
    )
