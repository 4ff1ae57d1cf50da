"""Every figure on the report's page and in the terminal, against a plain recount of the files."""

import json
import re
import statistics
from collections import Counter
from dataclasses import dataclass, field
from functools import cache
from html.parser import HTMLParser
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import ASTRONOMY, CONTRACTS, POOL, cli, records_in, run, table_in, texts_in, write

import dsir
from dsir.batch import Batch
from dsir.features import twin
from dsir.features.ngrams import Features
from dsir.io.json_lines import LineRecords
from dsir.io.records import Reader
from dsir.reporting import kl
from dsir.reporting.text import percent
from dsir.reporting.urls import host_of, urls_of

pytestmark = pytest.mark.full_report

MIN_TOKENS = 60
PLOT_HEIGHT = 170


@dataclass
class Element:
    tag: str
    attributes: dict
    children: list = field(default_factory=list)

    @property
    def text(self):
        return "".join(child if isinstance(child, str) else child.text for child in self.children)

    def all(self, tag, kind=None):
        """The elements below this one that have a tag and, if given, a class."""
        found = []
        for child in self.children:
            if isinstance(child, Element):
                if child.tag == tag and kind in (None, *child.attributes.get("class", "").split()):
                    found.append(child)
                found += child.all(tag, kind)
        return found

    def tables(self, title):
        """The rows of each table that has this first heading, without their empty cells."""
        tables = [table for table in self.all("table") if table.all("th")[0].text == title]
        return [
            [[cell.text for cell in row.all("td") if cell.text] for row in table.all("tr")[1:]]
            for table in tables
        ]


class Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.open = [Element("", {})]

    def handle_starttag(self, tag, attributes):
        self.open[-1].children.append(Element(tag, dict(attributes)))
        if tag not in ("meta", "br"):
            self.open.append(self.open[-1].children[-1])

    def handle_endtag(self, tag):
        self.open.pop()

    def handle_data(self, data):
        self.open[-1].children.append(data)


def page_of(out):
    parser = Parser()
    parser.feed((out / "report.html").read_text("utf-8"))
    return parser.open[0]


def example_groups(page):
    """The page's lists of sample rows, without those of leaks and duplicates."""
    return [group for group in page.all("details") if not group.text.startswith(("Leaks", "Duplicates"))]


@cache
def words(text):
    return twin.tokens(text, "fast")


def tokens(rows):
    return sum(len(words(row["text"])) for row in rows)


def ngram_counts(rows):
    counts = Counter()
    for row in rows:
        row_words = words(row["text"])
        counts.update(row_words)
        counts.update(map(" ".join, pairwise(row_words)))
    return counts


def assert_shows(shown, value):
    """A number, or a percentage, is `value` rounded to the digits that it has."""
    digits = shown.replace(",", "").removesuffix("%")
    scale = 100 if shown.endswith("%") else 1
    assert abs(float(digits) - scale * value) <= 0.5001 / 10 ** len(digits.partition(".")[2]), (shown, value)


def assert_says(text, template, *values):
    """`text` has the template, with each # in it showing its value."""
    pattern = r"([-+]?\d[\d,]*(?:\.\d+)?%?)".join(map(re.escape, template.split("#")))
    match = re.search(pattern, " ".join(text.split()))
    assert match, (template, text)
    for shown, value in zip(match.groups(), values, strict=True):
        assert_shows(shown, value)


@dataclass
class Finished:
    """A run, and what a recount needs: its pool's rows, and the rows that were selected for each target."""

    out: Path
    printed: str
    pool: list
    by_target: list

    def __post_init__(self):
        self.page = page_of(self.out)
        self.report = json.loads((self.out / "report.json").read_text())
        self.selected = [row for rows in self.by_target for row in rows]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A pool of two files, in which most rows have a URL."""
    folder = tmp_path_factory.mktemp("figures").resolve()
    rows = records_in(POOL)[::2]
    for k, row in enumerate(rows):
        row["host"] = f"{row['meta']['domain']}{k % 4}.org" if k % 7 else None
        row["url"] = row["host"] and f"https://www.{row['host']}/{k}"
    for k in range(2):
        write(folder / f"pool/{k}.jsonl", rows[k::2])
    return folder


@pytest.fixture(scope="module")
def selection(folder):
    flags = f"--target {CONTRACTS}=3 --target {ASTRONOMY}=2 --tokens 14000 --min-tokens {MIN_TOKENS}"
    out = folder / "selection"
    printed = cli("select", folder / "pool", *flags.split(), "--domain-field", "meta.domain", "--out", out)
    pairs = list(zip(records_in(out / "data"), table_in(out / "index"), strict=True))
    by_target = [[row | entry for row, entry in pairs if entry["target"] == k] for k in range(2)]
    return Finished(out, printed.stdout, records_in(folder / "pool"), by_target)


@pytest.fixture(scope="module")
def theirs(folder):
    """`dsir report` on a selection that dsir did not make."""
    pool = records_in(folder / "pool")
    rows = [row for k, row in enumerate(pool) if row["meta"]["domain"] == "contracts" or k % 20 == 0]
    flags = f"--pool {folder / 'pool'} --target {CONTRACTS} --heldout {ASTRONOMY} --domain-field meta.domain"
    printed = cli("report", write(folder / "theirs.jsonl", rows), *flags.split(), "--out", folder / "report")
    return Finished(folder / "report", printed.stdout, pool, [rows])


@pytest.fixture(params=["selection", "theirs"])
def either(request):
    return request.getfixturevalue(request.param)


def test_a_selections_totals(selection):
    pool = selection.pool
    selected = selection.selected
    tiles = selection.page.all("dl")[0].text
    assert_says(tiles, "Documents" + f"{len(selected)}# of the pool", len(selected) / len(pool))
    assert_says(tiles, f"dsir tokens{tokens(selected):,}# of the pool", tokens(selected) / tokens(pool))
    assert_says(
        selection.printed,
        "Selected # of # documents # of # dsir tokens (#), #kB of text",
        *(len(selected), len(pool), tokens(selected), tokens(pool), tokens(selected) / tokens(pool)),
        sum(len(row["text"].encode()) for row in selected) / 1000,
    )
    assert "Pool          2 files" in selection.printed
    short = sum(tokens([row]) < MIN_TOKENS for row in pool)
    assert_says(selection.page.text, "Left out: # under # dsir tokens", short, MIN_TOKENS)
    assert_says(selection.printed, "Left out # under # dsir tokens", short, MIN_TOKENS)
    assert_says(
        selection.page.text, "all # selected documents and all # documents of", len(selected), len(pool)
    )


def test_the_totals_of_another_tools_selection(theirs):
    selected = theirs.selected
    assert_says(theirs.page.all("dl")[0].text, "Documents# dsir tokens#", len(selected), tokens(selected))
    size = sum(len(row["text"].encode()) for row in selected) / 1000
    assert_says(
        theirs.printed, "1 file: # documents, # dsir tokens, #kB", len(selected), tokens(selected), size
    )


def test_each_targets_share_is_in_the_budgets_unit(selection):
    (table,) = selection.page.tables("Selected for")
    for cells, rows, path, asked in zip(
        table, selection.by_target, (CONTRACTS, ASTRONOMY), (0.6, 0.4), strict=True
    ):
        share = tokens(rows) / tokens(selection.selected)
        assert abs(share - len(rows) / len(selection.selected)) > 0.01
        assert_says(" ".join(cells), f"{path} # # # #", len(rows), tokens(rows), share, asked)
        assert_says(
            selection.printed, f"{path} selected for it: # documents, # of the dsir tokens", len(rows), share
        )


@pytest.mark.parametrize(("title", "unnamed"), [("Host", "(no URL)"), ("Domain", "(none)")])
def test_the_shares_of_hosts_and_domains(either, title, unnamed):
    def name_of(row):
        return (row["host"] if title == "Host" else row["meta"]["domain"]) or unnamed

    def shares(names):
        sides = [
            (rows, [row for row in rows if name_of(row) in names]) for rows in (either.pool, either.selected)
        ]
        return [size(part) / size(rows) for size in (tokens, len) for rows, part in sides]

    (table,) = either.page.tables(title)
    unlisted = set(map(name_of, either.pool)) - {name for name, *_ in table}
    for name, *cells in table:
        names = unlisted if name == f"{len(unlisted)} others" else {name}
        assert_says(" ".join(cells), "# # # #", *shares(names))
    for side in (0, 1):
        larger = [
            name
            for name, *_ in table
            if shares({name})[side] >= max(shares({n})[side] for n in [*unlisted, ""])
        ]
        assert len(larger) >= min(10, len(table))
    named = sorted(set(map(name_of, either.selected)) - {unnamed})
    largest = max(named, key=lambda name: shares({name})[1])
    (line,) = (line for line in either.printed.splitlines() if line.startswith(f"{title}s "))
    assert "by dsir tokens" in line
    assert_says(line, f": {largest} # (was #)", shares({largest})[1], shares({largest})[0])


def assert_plots(figure, kind, values, edges, scale=float):
    """The bars, read off the figure's own axes, are the shares of `values` between the `edges`."""
    labels = figure.all("text")
    top_line = figure.all("line", "grid")[-1]
    top_label = [label for label in labels if label.attributes["text-anchor"] == "end"][-1]
    per_pixel = float(top_label.text[:-1]) / 100 / (PLOT_HEIGHT - float(top_line.attributes["y1"]))
    bars = re.findall(r"V([\d.]+)H([\d.]+)", figure.all("path", kind)[0].attributes["d"])
    counts = np.histogram(np.clip(values, edges[0], edges[-1]), edges)[0]
    assert [(PLOT_HEIGHT - float(y)) * per_pixel for y, _ in bars] == pytest.approx(
        counts / len(values), abs=1e-3
    )
    ends = [0, *(float(x) for _, x in bars)]
    ticks = [label for label in labels if re.fullmatch(r"(cut-off )?-?[\d,.]+", label.text)]
    assert len(ticks) > 2
    for tick in ticks:
        value = scale(float(tick.text.removeprefix("cut-off ").replace(",", "")))
        at = np.interp(float(tick.attributes["x"]), ends, list(map(scale, edges)))
        # A place is rounded to a tenth of a pixel, and the plot is 800 wide.
        assert at == pytest.approx(value, abs=0.01 + (scale(edges[-1]) - scale(edges[0])) / 8000)


def test_lengths(either):
    pool, selected = ([tokens([row]) for row in rows] for rows in (either.pool, either.selected))
    assert_says(
        either.page.text,
        "median document has # tokens in the pool and # in the selection; the means are # and #",
        *(summary(side) for summary in (statistics.median, statistics.mean) for side in (pool, selected)),
    )
    for kind, lengths in (("pool", pool), ("selected", selected)):
        assert_plots(either.page.all("figure")[0], kind, lengths, either.report["lengths"]["edges"], np.log)


def test_scores_and_rows_at_the_top_and_at_the_margin(selection):
    pool_scores = dsir.Model(selection.out / "model.npz").score([row["text"] for row in selection.pool])
    for k, rows in enumerate(selection.by_target):
        weights = sorted((row["log_weight"] for row in rows), reverse=True)
        scores = selection.report["targets"][k]["scores"]
        figure = selection.page.all("figure")[1 + k]
        assert_plots(figure, "selected", weights, scores["edges"])
        assert_plots(figure, "pool", pool_scores[:, k], scores["edges"])
        assert_says(figure.text.replace("log-weight", " "), "cut-off #", scores["cutoff"])
        nearest = sorted(weights[5:], key=lambda weight: abs(weight - scores["cutoff"]))[:5]
        top, margin, _ = example_groups(selection.page)[3 * k : 3 * k + 3]
        for shown, wanted in ((top, weights[:5]), (margin, sorted(nearest, reverse=True))):
            for row, weight in zip(shown.all("div", "row"), wanted, strict=True):
                assert_says(row.text, "log-weight #", weight)


def test_the_margin_is_at_the_cut_off_and_not_the_luckiest_draws(tmp_path, model):
    target = run(tmp_path, model=model, docs=400, temperature=300).report["targets"][0]
    cutoff = target["scores"]["cutoff"]
    assert min(entry["log_weight"] for entry in table_in(tmp_path / "index")) < cutoff - 1
    nearest = sorted(abs(entry["log_weight"] - cutoff) for entry in table_in(tmp_path / "index"))
    assert sorted(abs(row["log_weight"] - cutoff) for row in target["examples"]["margin"]) == nearest[:5]


def test_each_row_is_shown_with_its_source(either):
    selected = {row["text"] for row in either.selected}
    rows_in = cache(records_in)
    assert len(example_groups(either.page)) == 3 * len(either.by_target)
    for group in example_groups(either.page):
        for shown in group.all("div", "row"):
            path, number, url = re.fullmatch(r"(.*), row (\d+)\s*(\S*)", shown.all("p")[0].text).groups()
            row = rows_in(Path(path))[int(number)]
            assert url == (row["url"] or "")
            assert shown.all("div")[0].text.split()[:20] == row["text"].split()[:20]
            assert_says(shown.text, f"· # dsir tokens · {row['meta']['domain']}", tokens([row]))
            assert (row["text"] in selected) != group.text.startswith("Rejected")
            assert ("· left out: under 60 dsir tokens" in shown.text) == (
                either.out.name == "selection" and tokens([row]) < MIN_TOKENS
            )


def test_ngrams_are_telling_and_their_frequencies_count_every_occurrence(either):
    pool = ngram_counts(either.pool)
    for title in ("For", "Against"):
        for table, rows in zip(either.page.tables(title), either.by_target, strict=True):
            selected = ngram_counts(rows)
            assert len(table) == 15
            for ngram, _, *cells in table:
                frequencies = [1e6 * counts[ngram] / counts.total() for counts in (selected, pool)]
                assert_says(" ".join(cells), "# #", *frequencies)
                assert max(frequencies) >= 2 * min(frequencies)
                assert (frequencies[0] > frequencies[1]) == (title == "For")
                assert all(
                    word.isalnum() and pool[word] < 0.002 * tokens(either.pool) for word in ngram.split()
                )


def test_an_ngrams_weight_is_the_tables_above_the_pools_average(selection):
    features = Features(buckets=1 << 16)
    counts = features.zeros()
    features.extract(Batch.of(row["text"] for row in selection.pool), fresh=True, counts=counts)
    for k, table in enumerate(np.load(selection.out / "model.npz")["tables"]):
        for ngram, weight, *_ in selection.page.tables("For")[k] + selection.page.tables("Against")[k]:
            assert_shows(weight, table[twin.buckets(ngram, features)[-1]] - np.average(table, weights=counts))


def test_the_kl_figures_shown_are_the_reports(either):
    report = either.report
    figures = [report["kl_reduction"], *report["interval"]]
    assert_says(either.page.text, "is # nats, against # for", report["kl_selected"], report["kl_random"])
    tile = either.page.all("dd")[0]
    assert_says(" ".join(child.text for child in tile.children), "# # to #", *figures)
    assert_says(either.printed, "KL reduction # nats (# to #)", *figures)
    divergences = report["kl_random"], report["kl_selected"], report["paper"]
    assert_says(either.printed, "random #, selected #; the paper's figure is #", *divergences)
    parts = report["targets"] if len(either.by_target) > 1 else []
    (table,) = either.page.tables("Target")
    for (_, *cells), part in zip(table, [report, *parts], strict=True):
        assert_says(" ".join(cells), "# # to # #", part["kl_reduction"], *part["interval"], part["paper"])
    for part in parts:
        assert_says(
            either.printed, f"# nats (# to #) for {part['name']}", part["kl_reduction"], *part["interval"]
        )


def test_the_divergences_and_the_papers_figure_are_their_definitions(theirs):
    def shares(texts, features, added=0.0):
        counts = features.zeros()
        features.count(Batch.of(texts), counts)
        return (counts + added) / (counts + added).sum()

    selected, pool = ([row["text"] for row in rows] for rows in (theirs.selected, theirs.pool))
    heldout = shares(texts_in(ASTRONOMY), kl.KL_FEATURES)
    seen = heldout > 0
    divergence = (
        heldout[seen]
        @ np.log(heldout / shares(selected, kl.KL_FEATURES, 0.5), where=seen, out=0 * heldout)[seen]
    )
    assert_says(theirs.page.text, "KL divergence from the target is #", divergence)
    p, q, s = (shares(texts, Features()) for texts in (texts_in(CONTRACTS), pool, selected))
    assert_says(theirs.printed, "the paper's figure is #", p @ np.log((s + 1e-10) / (q + 1e-10)))


def settings_of(out):
    rows = page_of(out).all("table", "settings")[0].all("tr")
    return {row.all("th")[0].text: row.all("td")[0].text for row in rows}


def test_the_settings_have_the_inputs_and_each_filter(selection, theirs, folder, tmp_path, model):
    pool = f"2 files: {folder}/pool/0.jsonl, {folder}/pool/1.jsonl"
    plain = {"Pool": pool, "--quality-filter": "off", "--min-tokens": "60", "--exclude": "off"}
    assert settings_of(selection.out).items() >= plain.items()
    assert "--tokens 14000 " in settings_of(selection.out)["Other options"]
    assert settings_of(theirs.out).items() >= {"Pool": pool, "Selection": f"{folder}/theirs.jsonl"}.items()
    for dedupe, shown in ((True, "on"), (False, "off")):
        out = run(
            tmp_path / shown, model=model, docs=5, dedupe=dedupe, exclude=ASTRONOMY, text_field=["text"] * 2
        ).out
        assert settings_of(out).items() >= {"--dedupe": shown, "--exclude": str(ASTRONOMY.resolve())}.items()
        assert "--text-field text --text-field text" in settings_of(out)["Other options"]


def test_figures_from_samples_say_so(folder, tmp_path, model, monkeypatch):
    monkeypatch.setattr("dsir.reporting.samples.SAMPLE_BYTES", 40_000)
    printed = cli("select", folder / "pool", "--model", model, "--docs", 10, "--out", tmp_path).stdout
    sampled = json.loads((tmp_path / "report.json").read_text())["sample_documents"]["pool"]
    assert_says(page_of(tmp_path).text, "all # selected documents and a random # documents of", 10, sampled)
    assert "by dsir tokens, in samples" in printed


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_row_numbers_run_on_through_a_files_shards(folder, tmp_path, tiny_units, monkeypatch, suffix):
    rows = records_in(folder / "pool")
    files = [write(tmp_path / f"{name}{suffix}", part) for name, part in (("some", rows[::2]), ("all", rows))]
    if suffix == ".parquet":
        for path in files:
            pq.write_table(
                pa.Table.from_pylist(records_in(path)), path, row_group_size=40, compression="none"
            )
    options = {"pool": files[1], "target": CONTRACTS, "quiet": True}
    examples = dsir.report(files[0], out=tmp_path / "whole", **options).report["targets"][0]["examples"]
    for kind, path, source in (
        ("top", files[0], rows[::2]),
        ("margin", files[0], rows[::2]),
        ("rejected", files[1], rows),
    ):
        for row in examples[kind]:
            assert (row["source"], row.get("url")) == (str(path.resolve()), source[row["row"]]["url"])
            assert source[row["row"]]["text"].startswith(row["text"][:-1])
    monkeypatch.setattr("dsir.pipeline.sample.WHOLE_BYTES", 1000)
    examples = dsir.report(files[0], out=tmp_path / "parts", **options).report["targets"][0]["examples"]
    assert {row["row"] for row in examples["rejected"]} == {None}


def test_a_chunk_is_shown_with_its_place_in_its_row(tmp_path, model):
    for row in run(tmp_path, model=model, docs=20, chunk=30).report["targets"][0]["examples"]["top"]:
        assert texts_in(Path(row["source"]))[row["row"]][row["start"] : row["end"]] == row["text"]
        assert f"row {row['row']}, characters {row['start']:,} to {row['end']:,}" in page_of(tmp_path).text


def test_urls_are_found_where_corpora_keep_them():
    url = "https://a.org/x"
    have = [
        {"url": url},
        {"URL": url},
        {"id": "http://other.org", "metadata": {"url": url}},
        {"url": None, "metadata": {"WARC-Target-URI": url}},
        {"meta": {"url": url}, "score": float("nan")},
        {"meta": json.dumps({"url": url})},
        {"meta": str({"url": url})},
        {"warc_headers": {"warc-target-uri": url}},
        {"id": url},
    ]
    lack = [{"text": url}, url, {"url": 7, "meta": [url]}, {"url": "javascript:'http"}, {"id": "a"}]
    found = urls_of(LineRecords(Batch.of(json.dumps(record) + "\n" for record in have + lack), Reader()))
    assert [found[k] for k in range(len(found))] == [url] * len(have) + [""] * len(lack)
    urls = ["https://WWW.A.org:80/b@c", "http://me:x@a.org?q", "http://[::1]:8/", "http://", ""]
    assert list(map(host_of, urls)) == ["a.org", "a.org", "[::1]", "", ""]


def test_a_url_stays_text(tmp_path, model):
    url = 'http://<img>"onerror=x\x1b/<a href=b>'
    pool = write(tmp_path / "pool.jsonl", [{"text": text, "url": url} for text in texts_in(POOL)[::50]])
    printed = cli("select", pool, "--model", model, "--docs", 5, "--out", tmp_path / "out").stdout
    page = page_of(tmp_path / "out")
    assert url.replace("\x1b", r"\x1b") in page.text
    assert not page.all("a") + page.all("img")
    assert r'<img>"onerror=x\x1b 100%' in printed


def test_a_share_is_never_rounded_to_none_or_to_all():
    assert list(map(percent, (0, 0.00004, 0.5, 0.9999, 1))) == [
        "0.0%",
        "0.004%",
        "50.0%",
        "over 99.9%",
        "100.0%",
    ]
