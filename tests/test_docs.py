"""The examples in the README and the docs run."""

import glob
import re
import runpy
import shlex
import shutil
import subprocess
from importlib.util import find_spec

import pytest
from dsir_cli.main import main
from helpers import ASTRONOMY, CONTRACTS, POOL, ROOT, cli, texts_in, write
from plain_fasttext import one_dimension

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# The examples of quality-corpus.md build on each other, and have a test of their own.
EXAMPLE_PAGES = [page for page in PAGES if page.name != "quality-corpus.md"]
# What stands in for the clusters, stores and sizes of the shell examples.
STAND_INS = {
    r"/data/pool|s3://corpus/raw|hf:HuggingFaceFW\S+": "raw",
    r"hf:openai\S+": "law.jsonl",
    r"openai-community/gpt2": "sample_data/tokenizer",
    r"s3://corpus/| --address auto| > \S+": "",
    r"\$SLURM_ARRAY_TASK_ID/64": "1/1",
    r"[\d.]+[MB]\b": "9K",
}
# A dry run's forecast of the time, and the digits of a weight or a cut-off that rounding errors may change.
MACHINE_DEPENDENT = re.compile(r"(?<=^Time ).*|(?<=0\.\d{4})\d+|(?<=^Cut-off {7}\d{3}\.\d)\d+", re.MULTILINE)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def commands(page):
    """The arguments of each dsir command, also within sbatch's quotes and after torchrun."""
    script = "\n".join(blocks(page, "sh")).replace("\\\n", " ")
    for quoted, bare in re.findall(r"'dsir (.*)'|(?:^dsir|-m dsir_cli) (.*)", script, re.MULTILINE):
        command = quoted or bare
        for pattern, stand_in in STAND_INS.items():
            command = re.sub(pattern, stand_in, command)
        words = shlex.split(command, comments=True)
        yield [
            name
            for word in words
            for name in ("*" in word and f"'{word}'" not in command and glob.glob(word)) or [word]
        ]


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "sample_data", tmp_path / "sample_data")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_the_documented_help_is_current():
    script = runpy.run_path(ROOT / "scripts/cli_docs.py")
    assert script["PAGE"].read_text("utf-8") == script["page"](), "run scripts/cli_docs.py"


def test_each_commands_help_begins_with_an_example_that_it_accepts():
    commands = runpy.run_path(ROOT / "scripts/cli_docs.py")["commands"](main)
    for name, command in (pair for pair in commands if pair[0] != "trees"):
        _, example, *_ = cli(*name.split(), "--help").stdout.split("\n\n")
        assert example.startswith(f"Example:\n  dsir {name} ")
        command.make_context(name, shlex.split(example.partition(f"dsir {name}")[2]))


def test_no_commands_summary_is_cut_short():
    assert not re.search(r"\w\.\.\.$", cli("--help").stdout.partition("Commands:")[2], re.MULTILINE)


def test_links_between_the_pages_lead_somewhere():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            linked = page.parent / name if name else page
            assert linked.is_file(), (page.name, name)
            if anchor:
                headings = re.findall("^#+ (.*)", linked.read_text("utf-8"), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
                assert anchor in anchors, (page.name, name, anchor)


@pytest.mark.full_report
@pytest.mark.parametrize("page", ["README.md", "docs/walkthrough.md"])
def test_the_console_examples_show_what_their_commands_print(checkout, page):
    pytest.importorskip("tokenizers")
    transcript = "".join(blocks(ROOT / page, "console")).replace("\\\n", " ")
    examples = re.split(r"^\$ ", transcript, flags=re.MULTILINE)[1:]
    assert examples
    for example in examples:
        command, _, shown = example.partition("\n")
        if command.startswith("dsir "):
            result = cli(*shlex.split(command)[1:])
            assert result.exit_code == 0, (command, result.stderr)
            printed = result.stdout.replace(str(checkout), "…")
            assert MACHINE_DEPENDENT.sub("", printed) == MACHINE_DEPENDENT.sub("", shown), command
        else:  # other tools pad their columns differently on each system
            printed = subprocess.check_output(command, shell=True, encoding="utf-8")
            assert printed.split() == shown.split(), command


@pytest.mark.parametrize(
    "page", [page for page in EXAMPLE_PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_the_python_examples_run(checkout, page):
    names = {}
    for block in blocks(page, "python"):
        for extra in re.findall("datatrove|torch|conllu|tokenize", block):
            pytest.importorskip("tokenizers" if extra == "tokenize" else extra)
        exec(block, names)
        for out in re.findall(
            r'(?:out=|out_dir=|Writer\(|save\()"(.*?)"', block.replace("dry_run=True, out=", "")
        ):
            assert (checkout / out).is_file() or any((checkout / out).iterdir())


def test_the_shell_examples_run(checkout, model):
    pytest.importorskip("tokenizers")
    files = {
        "raw/web.jsonl": POOL / "contracts.jsonl",
        "raw/code.jsonl": POOL / "code.jsonl",
        "law.jsonl": CONTRACTS,
    }
    files |= {"crawl/0/0.jsonl.zst": POOL / "forum.jsonl", "other-tool/0.jsonl": POOL / "contracts.jsonl"}
    for name, path in (files | {"papers/0.jsonl": ASTRONOMY, "evals/0.jsonl": ASTRONOMY}).items():
        fields = ("text", "content", "question", "answer")
        others = {"meta": {"source": name}, "language": "en", "topic": name}
        write(
            checkout / name,
            [dict.fromkeys(fields, text) | others for text in texts_in(path)],
        )
    write(checkout / "rated.jsonl", [{"text": text, "score": len(text)} for text in texts_in(CONTRACTS)])
    one_dimension({"the": 1.0}, labels=("__label__hq", "__label__cc")).save(checkout / "quality.bin")
    write(checkout / "out/model.npz", model.read_bytes())
    write(checkout / "law.yaml", blocks(ROOT / "docs/repeating.md", "yaml")[0].replace("2.5B", "9K").encode())
    ran = set()
    for arguments in (command for page in EXAMPLE_PAGES for command in commands(page)):
        if "base" in arguments:  # a model for eight GPUs
            main.get_command(None, "mix").make_context("mix", arguments[1:])
            continue
        if arguments[0] == "trees" and not find_spec("conllu"):
            ran.add("trees")
            continue
        if "--out" in arguments and "--update" not in arguments:
            shutil.rmtree(arguments[arguments.index("--out") + 1], ignore_errors=True)
        result = cli(
            *arguments, *["--steps", 30, "--repeats", 2] * (arguments[0] in ("mix", "compare", "sweep"))
        )
        assert result.exit_code == 0, (arguments, result.stderr)
        ran.add(arguments[0])
    assert ran == set(main.list_commands(None))
