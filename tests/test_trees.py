"""`dsir trees` and its estimator, as they are used."""

import bz2
import gzip
import json
import lzma
import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import zstandard
from all_trees import is_tree
from helpers import ROOT, cli, write
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV

from dsir import DsirError, trees
from dsir.trees import Parser, Sentence
from dsir.trees.attachment import attachment_scores

conllu = pytest.importorskip("conllu")
TRAIN, DEV, TEST = (ROOT / f"sample_data/trees/{name}.conllu" for name in ("train", "dev", "test"))
AWKWARD = """# newdoc
# a comment with no value
#sent_id=1
# note = first
# note = second
1-2\tshe'd\t_\t_\t_\t_\t_\t_\t_\t_
1\tshe\tshe\tPRON\t_\tB=1|A=2\t{}\t2:nsubj|2.1:nsubj\tGloss=a=b|x|y=
2\tsaw\t_\tVERB\t_\t_\t{}\t0:root\t_
2.1\tfound\t_\tVERB\t_\t_\t_\t_\t2:conj\tCopyOf=2
3\t10  000\u2028\u00a0\t#\tNOUN\t_\t_\t{}\t_\tSpacesAfter=\u00a0

# the end
"""


def lines(*heads):
    return "".join(f"{k}\tw\t_\tNOUN\t_\t_\t{head}\tdep\t_\t_\n" for k, head in enumerate(heads, 1))


@pytest.fixture(scope="module")
def parser(tmp_path_factory):
    return trees.train(TRAIN, out=tmp_path_factory.mktemp("trees") / "parser.npz", quiet=True).out


def figures(*arguments):
    result = cli("trees", *arguments, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize("solver", ["marginal", "stochastic", "game", "likelihood"])
def test_each_solver_learns_the_grammar(tmp_path, solver):
    trained = figures("train", TRAIN, "--out", tmp_path / "a/b", "--solver", solver, "--steps", 40)
    assert (trained["sentences"], trained["solver"]) == (40, solver)
    assert (trained["duality_gap"] is None) == (solver in ("stochastic", "game"))
    scores = figures("eval", tmp_path / "a/b", TEST)
    assert scores["uas"] >= scores["las"] > 90


def test_eval_counts_what_parse_writes(parser):
    parsed = conllu.parse(cli("trees", "parse", parser, TEST).stdout)
    gold = conllu.parse(TEST.read_text())
    words = [pair for pairs in zip(parsed, gold, strict=True) for pair in zip(*pairs, strict=True)]
    heads, labels, kept = np.transpose(
        [(a["head"] == b["head"], a["deprel"] == b["deprel"], b["upos"] != "PUNCT") for a, b in words]
    )
    both = heads & labels
    wanted = [100 * right.mean() for right in (heads, both, heads[kept], both[kept])]
    assert list(figures("eval", parser, TEST).values()) == pytest.approx([*wanted, 40, len(words), 0])
    assert wanted[0] < 100
    assert f"{wanted[2]:.2f}" in cli("trees", "eval", parser, TEST).stdout


def test_attachment_scores_pass_over_subtypes_and_missing_labels():
    gold = Sentence(list("abcd."), None, [2, 0, 2, 2, 2], ["nmod:poss", "root", "obj", "_", "punct"])
    parsed = replace(gold, heads=[2, 0, 2, 2, 4], labels=["nmod", "root", "obl", "dep", "punct"])
    assert list(vars(attachment_scores([(gold, parsed)])).values()) == pytest.approx(
        [80, 50, 100, 200 / 3, 1, 5, 0]
    )
    alone = Sentence(["!"], ["PUNCT"], [0])
    assert list(vars(attachment_scores([(alone, alone)])).values()) == [100, None, None, None, 1, 1, 0]


@pytest.mark.parametrize("given", ["_\t_", "9\twrong"])
def test_parse_changes_only_heads_and_labels(parser, tmp_path, given):
    path = write(tmp_path / "in.conllu", AWKWARD.format(*[given] * 3).encode())
    assert cli("trees", "parse", parser, path).stdout == AWKWARD.format("2\tnsubj", "0\troot", "2\tobj")


SAVED = {
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "cr": lambda data: data.replace(b"\n", b"\r"),
    "byte-order marks": lambda data: b"\xef\xbb\xbf" + data.replace(b"\n\n", b"\n\n\xef\xbb\xbf"),
    "no end": bytes.rstrip,
    "loose": lambda data: b"\n" + data.replace(b"\n\n", b"\t \n\t\t\n\n"),
    "spaces": lambda data: data.replace(b"\t", b"    "),
    "gz": gzip.compress,
    "zst": zstandard.compress,
    "xz": lzma.compress,
    "bz2": bz2.compress,
}


@pytest.mark.parametrize("how", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(parser, tmp_path, how):
    path = write(tmp_path / "saved", SAVED[how](DEV.read_bytes()))
    assert trees.read_conllu(path) == trees.read_conllu(DEV)
    assert list(trees.parse(parser, path)) == list(trees.parse(parser, DEV))


def test_parse_is_a_filter_in_any_locale_and_loads_no_more_than_it_needs(parser):
    command = [sys.executable, "-X", "importtime", "-m", "dsir_cli", "trees", "parse", parser, "-"]
    text = AWKWARD.format(*["_\t_"] * 3).encode()
    done = subprocess.run(command, input=text, capture_output=True, env={"PYTHONIOENCODING": "ascii"})
    assert done.stdout.decode() == AWKWARD.format("2\tnsubj", "0\troot", "2\tobj")
    assert not {b"sklearn", b"torch", b"pyarrow", b"dsir.commands"} & set(done.stderr.split())


BAD = {
    "cycle": (lines(0, 3, 4, 3), 7, "cycle, 3 → 4 → 3"),
    "own head": (lines(0, 2), 6, "cycle, 2 → 2"),
    "far head": (lines(0, 3), 6, "head 3, out of range"),
    "negative head": (lines(-1, 0), 5, "head -1, out of range"),
    "no head": (lines(0, "_"), 6, "head '_'"),
    "word for head": (lines("root"), 5, "head 'root'"),
    "short line": (lines(0) + "2\tw\t_\tNOUN\t_\t_\t1\n", 6, "7 of CoNLL-U's 10 columns"),
    "long line": (lines(0).replace("w", "w\tx"), 5, "more than 10 columns"),
    "empty column": (lines(0).replace("w", ""), 5, "empty column"),
    "plain text": ("Just some words.\n", 5, "1 of CoNLL-U's 10 columns"),
    "no blank line": (lines(0) + lines(0), 6, "ID is '1' where word 2 should be"),
    "no word": ("1-2" + lines("_")[1:], 5, "no word"),
    "too long": (lines(*range(1001)), 5, "1,001 words, and the limit is 1,000"),
    "other columns": ("# global.columns = ID FORM HEAD\n" + lines(0), 5, "ten columns"),
    "latin-1": (lines(0).replace("w", "caf\udce9"), 5, "iconv"),
}


@pytest.mark.parametrize("fault", BAD)
def test_a_bad_sentence_names_its_file_and_line_or_is_skipped(parser, tmp_path, fault):
    text, line, problem = BAD[fault]
    text = f"{lines(0, 1)}\n# sent_id = 2\n{text}\n{lines(2, 0)}"
    path = write(tmp_path / "bad.conllu", text.encode(errors="surrogateescape"))
    commands = [["train", path, "--out", tmp_path / "out"], ["eval", parser, path]]
    for command in commands + [["parse", parser, path]] * ("head" not in fault and fault != "cycle"):
        result = cli("trees", *command)
        assert result.exit_code == 1
        assert f"{path}, line {line}: " in result.stderr
        assert problem in result.stderr
    assert not (tmp_path / "out").exists()
    result = cli("trees", *commands[0], "--on-error", "skip")
    assert "2 sentences, 4 words; 1 skipped" in result.stdout
    assert f"line {line}" in result.stderr
    assert figures(*commands[1], "--on-error", "skip")["skipped"] == 1


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"", "no sentence"),
        (b"# only a comment\n", "no sentence"),
        (DEV.read_text().encode("utf-16"), "iconv"),
        (gzip.compress(DEV.read_bytes())[:-30], "cut short"),
        (zstandard.compress(DEV.read_bytes())[:-30], "cut short"),
        (None, "No such file"),
    ],
    ids=["empty", "comment", "utf-16", "gzip", "zstd", "missing"],
)
def test_an_unusable_file_is_named(tmp_path, data, problem):
    path = tmp_path / "bad" if data is None else write(tmp_path / "bad", data)
    result = cli("trees", "train", path, "--out", tmp_path / "out")
    assert (result.exit_code, str(path) in result.stderr, problem in result.stderr) == (1, True, True)


def test_parse_takes_an_empty_file_but_not_one_whose_every_sentence_is_skipped(parser, tmp_path):
    assert list(trees.parse(parser, write(tmp_path / "empty", b""))) == []
    assert (
        cli("trees", "parse", parser, write(tmp_path / "prose", b"Words."), "--on-error", "skip").exit_code
        == 1
    )


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_under_parse_is_one_line(parser):
    command = [sys.executable, "-m", "dsir_cli", "trees", "parse", "/dev/stdin", TEST, "--quiet"]
    with open("/dev/full", "wb") as full:
        done = subprocess.run(command, input=parser.read_bytes(), stdout=full, stderr=subprocess.PIPE)
    wanted = b"Error: Standard output could not be written: No space left on device.\n"
    assert (done.returncode, done.stderr) == (1, wanted)


def test_training_warns_when_the_steps_run_out(tmp_path):
    assert "steps ran out" in cli("trees", "train", TRAIN, "--out", tmp_path / "a", "--steps", 2).stderr
    assert "steps ran out" not in cli("trees", "train", TRAIN, "--out", tmp_path / "a").stderr


def test_several_roots_need_their_flag(tmp_path):
    path = write(tmp_path / "forest.conllu", (lines(0, 0, 0) + "\n").encode() * 3)
    assert (
        "line 2: words 1 and 2 both have the head 0"
        in cli("trees", "train", path, "--out", tmp_path / "a").stderr
    )
    figures("train", path, "--out", tmp_path / "a", "--multi-root")
    assert figures("eval", tmp_path / "a", path)["uas"] == 100


@pytest.mark.parametrize(
    "flags",
    [
        "--l2 0",
        "--l2 1e300",
        "--steps 0",
        "--smoothing -1",
        "--solver game --smoothing 1",
        "--layer 3",
        "--no-templates",
        "--tolerance x",
        "--seed -1",
        "--out s3://bucket/a",
        "--out .",
        "--out -",
    ],
)
def test_a_wrong_flag_fails_before_anything_is_read(tmp_path, flags):
    assert cli("trees", "train", "missing", "--out", tmp_path / "a", *flags.split()).exit_code == 2


def test_only_a_parser_is_replaced(parser, tmp_path):
    path = write(tmp_path / "train.conllu", TRAIN.read_bytes())
    assert "will not be replaced" in cli("trees", "train", path, "--out", path).stderr
    assert path.read_bytes() == TRAIN.read_bytes()
    figures("train", DEV, "--out", write(tmp_path / "old.npz", parser.read_bytes()))
    assert (tmp_path / "old.npz").read_bytes() != parser.read_bytes()


def test_what_is_no_parser_is_refused(parser, model, tmp_path):
    stored = dict(np.load(parser))
    np.savez(tmp_path / "later.npz", **stored | {"format_version": 2})
    np.savez(tmp_path / "nan.npz", **stored | {"weights": stored["weights"] * np.nan})
    assert "later version" in cli("trees", "eval", tmp_path / "later.npz", TEST).stderr
    for path in (TEST, model, tmp_path / "nan.npz", write(tmp_path / "cut", parser.read_bytes()[:-99])):
        assert f"{path} is not a parser" in cli("trees", "parse", path, TEST).stderr


def test_a_parser_of_format_1_parses_as_when_it_was_stored():
    stored = ROOT / "tests/stored/parser-format-1"
    wanted = (stored / "parsed.conllu").read_text("utf-8")
    assert "".join(trees.parse(stored / "parser.npz", stored / "parsed.conllu")) == wanted


def test_the_estimator_is_the_command_and_survives_storing(parser, tmp_path):
    train = trees.read_conllu(TRAIN)
    test = trees.read_conllu(TEST)
    fitted = Parser().fit(iter(train))
    fitted.save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == parser.read_bytes()
    for other in (Parser.load(parser), pickle.loads(pickle.dumps(fitted))):
        assert other.predict(test) == fitted.predict(test)
        assert (other.objective_, other.duality_gap_) == (fitted.objective_, fitted.duality_gap_)
    assert fitted.score(test) == trees.evaluate(parser, TEST).uas
    assert fitted.predict(test[7:8]) == fitted.predict(test)[7:8]


def test_development_sentences_choose_among_the_iterates():
    train = trees.read_conllu(TRAIN)[:5]
    early = Parser(steps=10, l2=3).fit(train).predict(trees.read_conllu(TEST))
    chosen = Parser(steps=100, l2=3, tolerance=0).fit(train, dev=early)
    assert (chosen.steps_, chosen.dev_uas_, chosen.score(early)) == (10, 100, 100)


def test_scikit_learn_can_search_the_penalty():
    search = GridSearchCV(Parser(steps=10), {"l2": [1e6, 0.2]}, cv=2).fit(trees.read_conllu(TRAIN))
    assert search.best_params_ == {"l2": 0.2}


@settings(max_examples=50)
@given(
    st.lists(
        st.lists(st.tuples(st.text(), st.sampled_from(["VERB", "NOUN", "_", "?"])), min_size=1, max_size=30),
        max_size=3,
    )
)
def test_any_words_get_a_tree_with_one_root_label(parser, rows):
    for parsed in Parser.load(parser).predict(Sentence(*zip(*words, strict=True)) for words in rows):
        assert is_tree(parsed.heads, single_root=True)
        assert [label == "root" for label in parsed.labels] == [head == 0 for head in parsed.heads]


def test_the_longest_sentence_is_parsed(parser, tmp_path):
    (text,) = trees.parse(parser, write(tmp_path / "long", lines(*"_" * 1000).encode()))
    assert is_tree([word["head"] for word in conllu.parse(text)[0]], single_root=True)


@pytest.mark.parametrize("solver", ["marginal", "stochastic", "game", "likelihood"])
def test_one_word_without_tags_or_labels_is_enough(solver):
    fitted = Parser(solver, steps=3).fit([Sentence(["yes"], heads=[0])])
    (parsed,) = fitted.predict([Sentence(["no", "thanks"])])
    assert (fitted.objective_, parsed.labels, is_tree(parsed.heads, True)) == (0, ["_", "_"], True)


def test_tags_that_training_lacked_are_not_seen_and_those_it_had_are_missed(parser, caplog):
    train = trees.read_conllu(TRAIN)
    test = trees.read_conllu(TEST)
    fitted = Parser().fit(replace(sentence, upos=None) for sentence in train)
    assert fitted.score(test) == fitted.score(replace(sentence, upos=None) for sentence in test) > 75
    assert not caplog.records
    Parser.load(parser).predict([Sentence(["the", "boat"])])
    Parser().fit(train, dev=[replace(sentence, upos=None) for sentence in test])
    assert caplog.text.count("trained with UPOS") == 2


def test_the_estimator_refuses_what_is_no_treebank():
    with pytest.raises(NotFittedError):
        Parser().predict([])
    for bad, problem in (
        ([], "empty"),
        (str(TRAIN), "list of dsir.trees.Sentence"),
        ([["a"]], "list of dsir.trees.Sentence"),
        ([Sentence(["a"])], r"sentences\[0\] has no heads"),
        ([Sentence(["a", "b"], heads=[0, 0])], "single_root=False"),
    ):
        with pytest.raises(DsirError, match=problem):
            Parser().fit(bad)
    for columns, problem in (
        ([[]], "one word or more"),
        (["a b"], "list"),
        ([["a"], ["X", "Y"]], "has 2 upos"),
        ([[1]], "strings"),
    ):
        with pytest.raises(ValueError, match=problem):
            Sentence(*columns)
