"""The `leaks` section of hygiene.py: how many planted examples are kept out, and how many clean pages."""

import random
import re
import unicodedata
from typing import NamedTuple

from harness import print_table
from hygiene_files import (
    BENCHMARKS,
    UNRELATED_TARGET,
    allowed_rows,
    benchmark_files,
    percent,
    texts_in,
    write_records,
    write_texts,
)
from hygiene_peers import DECON_SETTINGS, rows_that_decon_flags

SHORT_WORDS = 13
HOST_WORDS = 100  # of a page, on each side of what is planted in it
TO_FULL_WIDTH = {code: code + 0xFEE0 for code in range(ord("!"), ord("~") + 1)}


class Example(NamedTuple):
    text: str
    question: str | None  # None if the text does not show where its answer begins
    answer: str | None

    @classmethod
    def of(cls, benchmark, text):
        """GSM8K's answers begin on the second line, and others' after the last question mark."""
        pattern = r"(.+?)\n(.+)" if benchmark == "gsm8k" else r"(.+\?)\s+(\S.*)"
        parts = re.fullmatch(pattern, text, re.DOTALL)
        if parts is None or benchmark == "lambada":
            return cls(text, None, None)
        return cls(text, *parts.groups())


class Planted(NamedTuple):
    benchmark: str
    form: str
    page: str


def forms_of(example, wrong_answers, rng):
    """Return an example's text in each form that it can take. A form that changes nothing is left out."""
    text, question, answer = example
    changed = {
        "upper case": text.upper(),
        "other punctuation": re.sub(r"[.,;:?!]+(?=\s|$)", lambda _: rng.choice(["", " —", "…", " ;"]), text),
        "other apostrophes": re.sub("['’]", lambda mark: rng.choice(["", "'’".replace(mark[0], "")]), text),
        "`_emphasis_`": re.sub(r"[^\W\d]{4,}", lambda word: rng.choice([word[0], f"_{word[0]}_"]), text),
        "NFD": unicodedata.normalize("NFD", text),
        "full width": text.translate(TO_FULL_WIDTH),
    }
    forms = {"whole": text}
    if len(text.split()) < SHORT_WORDS:
        forms[f"whole, under {SHORT_WORDS} words"] = text
    if question:
        choices = [answer, *rng.sample(wrong_answers, 3)]
        rng.shuffle(choices)
        lettered = "".join(f"\n({letter}) {choice}" for letter, choice in zip("ABCD", choices, strict=True))
        forms["flashcard"] = f"Question: {question}\nAnswer: {answer}"
        forms["question alone"] = question
        forms["lettered choices"] = f"{question}{lettered}\nAnswer: {answer}"
    return forms | {form: other for form, other in changed.items() if other != text}


def plant(examples, hosts, count, rng):
    """Return pages with `count` random examples of each benchmark in each form, or all that can take it.

    A flashcard is a page by itself. Any other form is a paragraph in the middle of a part of a real page.
    """
    planted = []
    for benchmark, its_examples in examples.items():
        answers = [example.answer for example in its_examples if example.answer]
        by_form = {}
        for example in its_examples:
            for form, text in forms_of(example, answers, rng).items():
                by_form.setdefault(form, []).append(text)
        for form, texts in by_form.items():
            for text in rng.sample(texts, min(count, len(texts))):
                words = rng.choice(hosts).split(" ")
                before = " ".join(words[:HOST_WORDS])
                after = " ".join(words[HOST_WORDS : 2 * HOST_WORDS])
                page = text if form == "flashcard" else f"{before}\n{text}\n{after}"
                planted.append(Planted(benchmark, form, page))
    return planted


def as_fields(example):
    """Return an example as a record with a `question`, and an `answer` if that can be told."""
    if example.question:
        return {"question": example.question, "answer": example.answer}
    return {"question": example.text}


def dropped_by_route(options, folder, pool, rows, examples):
    """Return the rows of `pool` that are kept out, for each way to name the examples and for decon."""
    import dsir

    files = benchmark_files(options.web)
    for benchmark, its_examples in examples.items():
        write_records(folder / f"fields/{benchmark}.jsonl", map(as_fields, its_examples))
    # The model is fitted on a pool without the planted pages.
    model = dsir.fit(options.web / "raw", target=files, out=folder / "model.npz", workers=1, quiet=True).out
    routes = {
        "`--target`": {"target": files},
        "`--heldout`": {"target": UNRELATED_TARGET, "heldout": files},
        "`--model`": {"model": model},
        "`--exclude`": {"target": UNRELATED_TARGET, "exclude": files},
        "`--exclude`, in fields": {"target": UNRELATED_TARGET, "exclude": folder / "fields"},
    }
    dropped = {}
    for number, (route, keywords) in enumerate(routes.items()):
        dropped[route] = rows - allowed_rows(pool, folder / f"out{number}", dedupe=False, **keywords)
    if options.decon:
        records = {name: list(map(as_fields, its_examples)) for name, its_examples in examples.items()}
        for name, settings in DECON_SETTINGS.items():
            dropped[name] = rows_that_decon_flags(options.decon, pool, records, settings, folder)
    return dropped


def show(options, folder):
    """Print the share of planted pages that are kept out, by form and by benchmark, and of clean ones."""
    rng = random.Random(options.seed)
    examples = {}
    for benchmark, file in zip(BENCHMARKS, benchmark_files(options.web), strict=True):
        examples[benchmark] = [Example.of(benchmark, text) for text in texts_in(file)]
    clean = texts_in(options.web / "raw")
    planted = plant(examples, texts_in(options.web / "raw/filtered.jsonl.zst"), options.examples, rng)
    pool = write_texts(folder / "pool/pages.jsonl", [*(row.page for row in planted), *clean])
    all_rows = set(range(len(planted) + len(clean)))
    dropped = dropped_by_route(options, folder, pool, all_rows, examples)

    def figures(name, rows, digits=1):
        shares = (percent(len(rows & by_route), len(rows), digits) for by_route in dropped.values())
        return [name, f"{len(rows):,}", *shares]

    planted_rows = set(range(len(planted)))
    for column in ("form", "benchmark"):
        groups = {}
        for number, row in enumerate(planted):
            groups.setdefault(getattr(row, column), set()).add(number)
        table = [figures(name, rows) for name, rows in groups.items()]
        table.append(figures("All", planted_rows))
        print_table(
            f"Planted examples that are kept out, by {column}", [column.title(), "Pages", *dropped], table
        )
    table = [figures("Clean pages", all_rows - planted_rows, digits=2)]
    print_table("Pages that are dropped, with all five benchmarks", ["", "Pages", *dropped], table)
