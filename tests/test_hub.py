"""Hugging Face datasets: saved folders, local repositories, and a stand-in for the Hub on loopback."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from helpers import POOL, records_in, run, table_in, write
from storing import delimited, read, store

from dsir import DsirError
from dsir.io import paths

RECORDS = [{"id": record["id"], "text": record["text"]} for record in records_in(POOL)[::5]]
CARD = b"""---
configs:
- config_name: tables
  default: true
  data_files:
  - {split: train, path: "tables/train-*"}
  - {split: test, path: "tables/test-*"}
- config_name: lines
  data_files: "lines/*"
---
"""
ODD_CARD = b"""---
configs: [{config_name: default, data_files: "*.csv", sep: "~"}]
---
"""


@pytest.fixture(scope="module")
def owner(tmp_path_factory):
    folder = tmp_path_factory.mktemp("owner")
    write(folder / "name/README.md", CARD)
    store(folder / "name/tables/train-0.parquet", RECORDS[:100])
    store(folder / "name/tables/train-1.parquet", RECORDS[100:])
    store(folder / "name/tables/test-0.parquet", RECORDS[:3])
    store(folder / "name/lines/a.json.gz", RECORDS)
    write(folder / "odd/README.md", ODD_CARD)
    write(folder / "odd/a.csv", delimited(RECORDS[:100], delimiter="~"))
    write(folder / "odd/b.csv", delimited(RECORDS[100:], delimiter="~"))
    write(folder / "sentences/a.txt", b"one\ntwo\n")
    return folder


def test_a_saved_dataset_is_its_listed_files(tmp_path, caplog):
    from datasets import Dataset, DatasetDict, load_from_disk

    splits = DatasetDict(test=Dataset.from_list(RECORDS[:3]), train=Dataset.from_list(RECORDS))
    splits.save_to_disk(tmp_path / "d", num_shards={"train": 3, "test": 1})
    load_from_disk(tmp_path / "d").map(lambda row: {"text": "changed"})
    assert any(tmp_path.glob("d/train/cache-*.arrow"))
    assert read(tmp_path / "d/train")[1] == read(f"hf:{tmp_path}/d")[1] == RECORDS
    assert read(tmp_path / "d/test")[1] == read(f"hf:{tmp_path}/d::test")[1] == RECORDS[:3]
    assert "Passed over" not in caplog.text
    assert read(tmp_path / "d")[1] == RECORDS
    assert f"{tmp_path}/d/test" in caplog.text
    os.remove(min(tmp_path.glob("d/train/data-*")))
    with pytest.raises(FileNotFoundError):
        read(tmp_path / "d")


@pytest.mark.parametrize(
    ("which", "records"),
    [
        ("name", RECORDS),
        ("name::test", RECORDS[:3]),
        ("name:lines:train", RECORDS),
        ("odd", RECORDS),
        ("sentences", [{"text": "one"}, {"text": "two"}]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_config_and_a_split_mean_what_they_do_to_datasets(owner, which, records):
    assert read(f"hf:{owner}/{which}")[1] == records


@pytest.mark.parametrize(
    ("which", "phrase"),
    [("::dev", "It has: train, test"), (":en", "tables.*lines"), (":a:b:c", "must be hf:NAME")],
)
def test_a_wrong_name_lists_the_right_ones(owner, which, phrase):
    with pytest.raises(DsirError, match=phrase):
        read(f"hf:{owner}/name{which}")


@pytest.mark.parametrize("which", ["name", "name:lines", "odd"])
def test_a_folder_is_not_taken_for_a_pattern(tmp_path, owner, which):
    shutil.copytree(owner, tmp_path / "w[1]")
    for decoy in ("name/tables/train-9.parquet", "name/lines/b.json.gz", "odd/a.csv"):
        store(tmp_path / "w1" / decoy, [{"text": "decoy"}])
    assert read(f"hf:{tmp_path}/w[1]/{which}")[1] == RECORDS


def test_a_file_is_another_when_the_card_changes_how_it_is_read(tmp_path, owner):
    def identity(card):
        write(tmp_path / "odd/README.md", card)
        return paths.find([f"hf:{tmp_path}/odd"]).files[0].identity

    shutil.copytree(owner / "odd", tmp_path / "odd")
    assert identity(ODD_CARD) == identity(ODD_CARD + b"More words.")
    assert identity(ODD_CARD) != identity(ODD_CARD.replace(b"~", b"|"))


def commit_of(folder):
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return hashlib.sha1(b"".join(path.read_bytes() for path in files)).hexdigest()


def serving(owner):
    """As much of the Hub's HTTP interface as `datasets` needs for the datasets some/*."""

    def entry(folder, path):
        contents = path.read_bytes() if path.is_file() else b""
        return {
            "type": "file" if path.is_file() else "directory",
            "path": path.relative_to(folder).as_posix(),
            "size": path.stat().st_size,
            "oid": hashlib.sha1(contents).hexdigest(),
        }

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            dataset, verb, _, name = [*unquote(url.path).partition("some/")[2].split("/", 3), "", "", ""][:4]
            folder = owner / dataset
            commit = commit_of(folder)
            path = folder / name
            status = 200
            headers = {"X-Repo-Commit": commit}
            body = b""
            if "locked" in name and self.command == "GET" and verb == "resolve":
                status = 403
            elif not (dataset and path.exists()):
                status = 404
                headers["X-Error-Code"] = "EntryNotFound" if folder.exists() else "RepoNotFound"
            elif verb == "resolve":
                body = path.read_bytes()
                headers["ETag"] = entry(folder, path)["oid"]
                if wanted := self.headers["Range"]:
                    start, stop = wanted.removeprefix("bytes=").split("-")
                    status = 206
                    body = body[int(start) : int(stop or len(body)) + 1]
            elif verb == "tree":
                deep = parse_qs(url.query.lower()).get("recursive") == ["true"]
                children = path.glob("**/*" if deep else "*")
                body = json.dumps([entry(folder, child) for child in children]).encode()
            elif verb == "paths-info":
                names = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
                asked = [folder / name for name in names]
                body = json.dumps([entry(folder, path) for path in asked if path.exists()]).encode()
            else:
                body = json.dumps({"id": f"some/{dataset}", "sha": commit}).encode()
            self.send_response(status)
            for key, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(key, str(value))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        do_HEAD = do_POST = do_GET

        def log_message(self, *_):
            pass

    return ThreadingHTTPServer(("127.0.0.1", 0), Hub)


FROM_THE_HUB = """
import logging, pathlib, sys, datasets, dsir, huggingface_hub
datasets.config.USE_PARQUET_EXPORT = False  # which would ask another host
model, owner = sys.argv[1:]
logging.getLogger("dsir").addHandler(logging.StreamHandler(sys.stdout))
logging.getLogger("dsir").setLevel(logging.INFO)

def select(name, out, **options):
    try:
        dsir.select(f"hf:some/{name}", model=model, docs=40, out=out, quiet=True, **options)
    except dsir.DsirError as error:
        print(error)

for name in ("name:tables", "name:lines", "odd", "other", "gated"):
    select(name, name.split(":")[-1])
dsir.fit("hf:some/name", target="hf:some/name::test=1", out="model.npz", quiet=True)

with open(f"{owner}/name/README.md", "a") as card:
    card.write("A new paragraph.")
select("name:tables", "tables")
select("name:tables", "again", work_dir="tables/.work")
pathlib.Path(owner, "name/lines/a.json.gz").write_bytes(pathlib.Path("other.json.gz").read_bytes())
select("name:lines", "lines")

datasets.load_dataset("some/name", "tables")
datasets.config.HF_HUB_OFFLINE = huggingface_hub.constants.HF_HUB_OFFLINE = True
select("name:tables", "offline")
select("odd", "not cached")
"""


@pytest.fixture(scope="module")
def hub_runs(tmp_path_factory, owner, model):
    """The folder in which FROM_THE_HUB ran, what it printed, and the dataset's first commit."""
    folder = tmp_path_factory.mktemp("hub")
    copy = shutil.copytree(owner, folder / "owner")
    store(copy / "gated/locked.parquet", RECORDS)
    store(folder / "other.json.gz", RECORDS[::-1])
    commit = commit_of(copy / "name")
    with serving(copy) as server:
        threading.Thread(target=server.serve_forever).start()
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(folder / "cache"),
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "NO_PROXY": "127.0.0.1",
        }
        command = [sys.executable, "-c", FROM_THE_HUB, model, copy]
        try:
            done = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
        finally:
            server.shutdown()
    assert done.returncode == 0, done.stderr
    return folder, done.stdout, commit


def test_a_dataset_on_the_hub_is_read_in_place_or_offline_from_the_cache(tmp_path, owner, model, hub_runs):
    folder, printed, commit = hub_runs
    wanted = read(run(tmp_path / "local", owner / "name/lines", model=model, docs=40).out)[1]
    assert [read(folder / out)[1] for out in ("tables", "lines", "odd", "offline")] == [wanted] * 4
    source = table_in(folder / "tables/index")[0]["source"]
    assert source.startswith(f"hf://datasets/some/name@{commit}/tables/train-")
    assert not list(folder.glob("cache/**/*odd*/**/*.csv"))

    # An edit of the card changes no file; an edit of a file does.
    assert "tables already holds this run" in printed
    assert f"Scores reused: {len(RECORDS)}. Scored now: 0." in printed
    assert "its pool differs in hf://datasets/some/name/lines/a.json.gz" in printed

    assert "hf:some/other: Dataset 'some/other' doesn't exist" in printed
    assert re.search(r"(?s)locked.parquet could not be fetched.*403.*hf auth login", printed)
    assert "Trying again" not in printed
    assert re.search(r"hf:some/odd: .*\nHF_HUB_OFFLINE is set", printed)
