"""`--encoder`, with a tiny random BERT that the tests make."""

import json
import shutil

import numpy as np
import pytest
from helpers import ROOT, cli

from dsir import DsirError, trees
from dsir.trees.encoder import Encoder

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
TRAIN = ROOT / "sample_data/trees/train.conllu"


def make_bert(folder, seed=0):
    """Each letter is a piece, and 62 pieces fill a window."""
    letters = "abcdefghijklmnopqrstuvwxyz."
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters)]
    transformers.BertTokenizer({piece: k for k, piece in enumerate(pieces)}).save_pretrained(folder)
    shape = {"hidden_size": 48, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 32}
    bert = transformers.BertModel(
        transformers.BertConfig(vocab_size=len(pieces), max_position_embeddings=64, **shape)
    )
    rng = np.random.RandomState(seed)  # whose numbers never change, since a stored parser depends on them
    for name, weights in sorted(bert.named_parameters()):
        if "LayerNorm" not in name:
            weights.data = torch.tensor(rng.random(weights.shape) / 5 - 0.1, dtype=torch.float32)
    bert.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return make_bert(tmp_path_factory.mktemp("bert"))


def test_a_words_vector_is_the_mean_of_its_pieces_whatever_the_batch(bert):
    pieces = transformers.AutoTokenizer.from_pretrained(bert)("ab cde", return_tensors="pt")
    layers = transformers.AutoModel.from_pretrained(bert)(**pieces, output_hidden_states=True).hidden_states
    for layer, states in ((None, layers[2]), (0, layers[0]), (3, layers[3])):
        vectors = Encoder(bert, layer).vectors([["a"] * 40, ["ab", "\u200b", "cde"]])[1]
        wanted = torch.stack([states[0, 1:3].mean(0), torch.zeros(48), states[0, 3:6].mean(0)])
        assert vectors == pytest.approx(wanted.detach().numpy(), abs=1e-5)


def test_every_word_of_a_sentence_past_the_window_has_a_vector(bert):
    encoder = Encoder(bert, None)
    done = []
    long, short = encoder.vectors([["word"] * 200, ["word"] * 15], done.append)
    assert np.linalg.norm(long, axis=1).min() > 1
    assert long[:10] == pytest.approx(short[:10], abs=1e-5)
    assert sum(done) == 2


@pytest.mark.parametrize("solver", ["marginal", "likelihood"])
def test_the_bilinear_features_alone_fit_a_few_trees(bert, tmp_path, solver):
    train = trees.read_conllu(TRAIN)[:8]
    fitted = trees.Parser(solver, encoder=bert, templates=False, l2=0.001, steps=100).fit(train)
    assert fitted.predict(train) == train
    fitted.save(tmp_path / "parser")
    assert not len(np.load(tmp_path / "parser")["buckets"])
    assert trees.Parser.load(tmp_path / "parser").predict(train) == train


def test_a_parser_finds_its_encoder_again_and_takes_no_other(bert, tmp_path, monkeypatch):
    shutil.copytree(bert, tmp_path / "first")
    monkeypatch.chdir(tmp_path)
    result = cli(
        "trees", "train", TRAIN, "--out", "parser", "--encoder", "first", "--dev", TRAIN, "--quiet", "--json"
    )
    assert not result.stderr
    monkeypatch.chdir(ROOT)
    command = "trees", "eval", tmp_path / "parser", TRAIN, "--json"
    assert json.loads(cli(*command).stdout)["uas"] == json.loads(result.stdout)["dev_uas"] > 95
    shutil.rmtree(tmp_path / "first")
    assert "could not be loaded" in cli(*command).stderr
    assert cli(*command, "--encoder", bert).exit_code == 0
    assert "gives other vectors" in cli(*command, "--encoder", make_bert(tmp_path / "other", seed=1)).stderr


def test_a_parser_whose_encoder_has_moved_can_be_fitted_again(bert, tmp_path):
    train = trees.read_conllu(TRAIN)[:3]
    first = shutil.copytree(bert, tmp_path / "first")
    fitted = trees.Parser(encoder=first, steps=3).fit(train)
    fitted.save(tmp_path / "parser")
    shutil.rmtree(first)
    moved = trees.Parser.load(tmp_path / "parser", encoder=bert)
    assert moved.encoder == bert
    assert moved.fit(train).objective_ == fitted.objective_


def test_an_encoders_parser_of_format_1_parses_as_when_it_was_stored(bert):
    stored = ROOT / "tests/stored/parser-format-1"
    wanted = (stored / "encoded.conllu").read_text("utf-8")
    assert "".join(trees.parse(stored / "encoded.npz", stored / "encoded.conllu", encoder=bert)) == wanted


def test_a_wrong_encoder_or_layer_is_refused(bert, tmp_path):
    command = "trees", "train", TRAIN, "--out", tmp_path / "parser", "--encoder"
    assert "from 0 to 3" in cli(*command, bert, "--layer", 4).stderr
    for name in (tmp_path, "no/such-model"):
        assert f"The encoder {name} could not be loaded" in cli(*command, name).stderr


def test_an_encoder_without_its_tokenizer_or_its_weights_is_refused(bert, tmp_path):
    model = transformers.AutoModel.from_pretrained(bert)
    model.save_pretrained(tmp_path)
    with pytest.raises(DsirError, match="no tokenizer"):
        Encoder(str(tmp_path), None)
    shutil.copytree(bert, tmp_path, dirs_exist_ok=True)
    model.save_pretrained(
        tmp_path, state_dict={f"own.{key}": value for key, value in model.state_dict().items()}
    )
    with pytest.raises(DsirError, match="weights are missing"):
        Encoder(str(tmp_path), None)
