"""A trainer's tokenizer gives the ids of `tokenizers`, and takes all text as text."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import POOL, texts_in
from hypothesis import example, given, settings
from hypothesis import strategies as st
from token_helpers import BYTE_LEVEL, END, added_token, byte_pair_definition, reference, write_tokenizer

from dsir import UsageError
from dsir.batch import Batch
from dsir.tokens import encoders
from dsir.tokens.tokenizer import Tokenizer

pytest.importorskip("gigatoken")

TEXTS = st.lists(
    st.lists(st.text() | st.sampled_from([END, " the", "'s", "\n\n", "   "])).map("".join), max_size=5
)


def ids_of(tokenizer, texts):
    return [ids.tolist() for ids in tokenizer.encode_batch(Batch.of(texts)).split()]


@pytest.fixture(scope="module")
def like_neox(tmp_path_factory):
    """It normalises, and has an added token that is not special."""
    definition = byte_pair_definition(more_merges=[("'", "s")]) | {"normalizer": {"type": "NFC"}}
    definition["added_tokens"].append(added_token("   ", len(definition["model"]["vocab"]), special=False))
    path = write_tokenizer(tmp_path_factory.mktemp("neox"), definition)
    return path, Tokenizer(path)


@settings(max_examples=60)
@given(TEXTS)
# A letter of Unicode 17, and an accent of Unicode 14, which the two libraries may know differently.
@example(["plain", "\U000323b0's", "", "a\u0898\u0323", f"{END}   {END}"])
def test_gigatoken_gives_the_ids_of_tokenizers(like_neox, texts):
    path, tokenizer = like_neox
    assert tokenizer.library == "gigatoken"
    assert ids_of(tokenizer, texts) == list(map(reference(path)[1], texts))


def test_a_setting_that_gigatoken_ignores_is_left_to_tokenizers(tmp_path):
    definition = byte_pair_definition(more_merges=[("Ġ", "Ġ"), (",", "Ġ")])
    path = write_tokenizer(tmp_path, definition | {"pre_tokenizer": BYTE_LEVEL | {"use_regex": False}})
    tokenizer = Tokenizer(path)
    assert tokenizer.library == "tokenizers"
    assert ids_of(tokenizer, ["one, zwo  x"]) == [reference(path)[1]("one, zwo  x")]


PIECES = ["<unk>", "</s>", *"<>/sunk▁"]
IN_THE_MODEL = {
    "unigram": {"type": "Unigram", "unk_id": 0, "vocab": [[piece, -1.0] for piece in PIECES]},
    "merges": {
        "type": "BPE",
        "unk_token": "<unk>",
        "vocab": {piece: k for k, piece in enumerate([*PIECES, "</", "</s"])},
        "merges": ["< /", "</ s", "</s >"],
    },
}


@pytest.mark.parametrize("model", IN_THE_MODEL)
def test_text_is_no_special_token_even_where_the_model_itself_could_make_one(tmp_path, model):
    added = [added_token("<unk>", 0), added_token("</s>", 1)]
    path = write_tokenizer(tmp_path, {"version": "1.0", "added_tokens": added, "model": IN_THE_MODEL[model]})
    tokenizer = Tokenizer(path)
    spelt, unknown = ids_of(tokenizer, ["</s><unk>", "x"])
    assert "".join(map(reference(path)[0].id_to_token, spelt)) == "</s><unk>"
    assert (tokenizer.eos_id, min(spelt), unknown) == (1, 2, [0])


def test_nothing_is_added_or_cut(tmp_path):
    plain = byte_pair_definition()
    end = {"id": END, "ids": [plain["added_tokens"][0]["id"]], "tokens": [END]}
    single = [{"SpecialToken": {"id": END, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    extras = {
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": single,
            "special_tokens": {END: end},
        },
        "truncation": {"max_length": 2, "strategy": "LongestFirst", "stride": 0, "direction": "Right"},
    }
    texts = texts_in(POOL)[:3]
    expected = list(map(reference(write_tokenizer(tmp_path / "plain", plain))[1], texts))
    assert ids_of(Tokenizer(write_tokenizer(tmp_path, plain | extras)), texts) == expected


@pytest.mark.parametrize("named", ["<|im_end|>", {"content": "<|im_end|>"}])
def test_the_end_of_text_is_the_option_then_the_configs_then_the_usual_one(tmp_path, named):
    definition = byte_pair_definition()
    size = len(definition["model"]["vocab"])
    definition["added_tokens"].append(added_token("<|im_end|>", size, special=False))
    assert Tokenizer(write_tokenizer(tmp_path, definition)).eos_id == size - 1
    write_tokenizer(tmp_path, definition, eos_token=named)
    tokenizer = Tokenizer(tmp_path)
    assert (tokenizer.eos_id, tokenizer.size) == (size, size + 1)
    assert size not in ids_of(tokenizer, ["<|im_end|>"])[0]
    assert Tokenizer(tmp_path, END).eos_id == size - 1
    with pytest.raises(UsageError, match=r"no token <end>.*--eos-token.*endoftext"):
        Tokenizer(tmp_path, "<end>").check_end_of_text()


def test_threads_new_encoders_and_a_pickled_copy_give_the_same_ids(tmp_path, monkeypatch):
    monkeypatch.setattr(encoders, "_TOKENS_PER_ENCODER", 3000)
    made = []
    real = encoders._gigatoken
    monkeypatch.setattr(encoders, "_gigatoken", lambda definition: made.append(1) or real(definition))
    path = write_tokenizer(tmp_path, byte_pair_definition())
    batches = [texts_in(POOL)[k::100] for k in range(12)]
    expected = [list(map(reference(path)[1], texts)) for texts in batches]
    tokenizer = pickle.loads(pickle.dumps(Tokenizer(path)))
    path.unlink()
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(lambda texts: ids_of(tokenizer, texts), batches)) == expected
    assert len(made) > 5
