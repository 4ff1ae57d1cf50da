import json
from collections import Counter

import pytest
from helpers import CONTRACTS, POOL, ROOT, cli, run, table_in, texts_in, write_texts

import dsir
from dsir.features import twin
from dsir.scorers.model import SelectionModel

pytestmark = pytest.mark.full_report

FORMAT_1 = ROOT / "tests/stored/model-format-1.npz"


@pytest.mark.parametrize("options", [{}, {"method": "dsir", "ngrams": 3}, {"features": "reference"}], ids=str)
def test_a_texts_parts_add_up_to_its_score(tmp_path, options):
    text = "The Tenant shall pay. The Tenant shall SAUTÉ 洋葱!"
    model = dsir.fit(POOL, target=CONTRACTS, out=tmp_path / "model.npz", quiet=True, **options).out
    dsir.score(write_texts(tmp_path / "one.jsonl", [text]), model=model, out=tmp_path / "scored", quiet=True)
    found, loaded = dsir.explain(model, text, top=999).targets[0], SelectionModel.load(model)
    parts = found["raising"] + found["lowering"]
    assert found["log_weight"] == table_in(tmp_path / "scored/scores")[0]["log_weight"]
    assert sum(part["weight"] for part in parts) == pytest.approx(found["log_weight"])
    assert "tenant shall" in [part["ngram"] for part in found["raising"]]
    assert "sauté" in [part["ngram"] for part in found["lowering"]]
    stored = dsir.explain(model).targets[0]
    assert len(stored["raising"]) == len(stored["lowering"]) == 20
    words = [twin.tokens(text, loaded.features.kind) for text in texts_in(CONTRACTS)]
    sizes = range(1, loaded.features.ngrams + 1)
    counts = Counter(
        " ".join(row[k : k + n]) for row in words for n in sizes for k in range(len(row) - n + 1)
    )
    for entry in stored["raising"]:
        assert entry["per_million"] == pytest.approx(1e6 * counts[entry["ngram"]] / counts.total())
    listed = " ".join(entry["ngram"] for entry in stored["raising"] + stored["lowering"]).split()
    assert all(map(str.isalnum, listed))
    assert not {"the", "of", "and", "a", "to"}.intersection(listed)


def test_a_stored_models_frequencies_of_buckets_are_not_shown_as_those_of_ngrams(model):
    assert "per million" in cli("explain", model).stdout
    printed = cli("explain", ROOT / "tests/stored/runs-format-1/select/model.npz").stdout
    assert "Raises the score" in printed
    assert "per million" not in printed


def test_explain_tells_of_repetition_and_takes_any_text(tmp_path):
    model = dsir.fit(POOL, target=CONTRACTS, out=tmp_path / "model.npz", quiet=True).out
    assert (
        "The text keeps 0% of a positive score" in cli("explain", model, texts_in(CONTRACTS)[0] * 12).stdout
    )
    for text in ("", "\udcff"):
        assert json.loads(cli("explain", model, text, "--json").stdout)["targets"][0]["tokens"] == len(text)
    assert "MODEL nowhere.npz: no such file" in cli("explain", "nowhere.npz").stderr


def test_a_model_of_format_1_selects_what_it_did(tmp_path):
    """The expected values were printed by the release that wrote the file."""
    result = run(tmp_path / "out", model=FORMAT_1, docs=20)
    index = table_in(tmp_path / "out/index")
    assert [entry["row"] for entry in index] == [
        3,
        6,
        7,
        10,
        16,
        17,
        28,
        29,
        37,
        39,
        43,
        46,
        51,
        64,
        68,
        77,
        81,
        84,
        89,
        99,
    ]
    assert index[0]["log_weight"] == 230.20401707203655
    assert result.report["interval"][0] < 2.072 < result.report["interval"][1]
    assert run(tmp_path / "again", model=tmp_path / "out/model.npz", docs=20).report == result.report
    assert (
        dsir.explain(FORMAT_1, texts_in(tmp_path / "out/data")[0]).targets[0]["log_weight"]
        == index[0]["log_weight"]
    )
    with pytest.raises(dsir.DsirError, match="Give a TEXT"):
        dsir.explain(FORMAT_1)
