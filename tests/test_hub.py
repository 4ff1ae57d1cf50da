"""Hugging Face datasets: saved folders, local repositories, and a stand-in for the Hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from helpers import POOL, records_in, run, write
from storing import delimited, read, store

from dsir import DsirError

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
COMMIT = "a" * 40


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


def serving(owner):
    """As much of the Hub's HTTP interface as `datasets` needs for the datasets some/*."""

    def entry(folder, path):
        name, oid = path.relative_to(folder).as_posix(), hashlib.sha1(bytes(path)).hexdigest()
        return {
            "type": "file" if path.is_file() else "directory",
            "path": name,
            "size": path.stat().st_size,
            "oid": oid,
        }

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            dataset, verb, _, name = [*unquote(url.path).partition("some/")[2].split("/", 3), "", "", ""][:4]
            folder = owner / dataset
            path, status, headers = folder / name, 200, {"X-Repo-Commit": COMMIT}
            if not (dataset and path.exists()):
                status, body = 404, b""
                headers["X-Error-Code"] = "EntryNotFound" if folder.exists() else "RepoNotFound"
            elif verb == "resolve":
                body, headers["ETag"] = path.read_bytes(), entry(folder, path)["oid"]
                if wanted := self.headers["Range"]:
                    start, stop = wanted.removeprefix("bytes=").split("-")
                    status, body = 206, body[int(start) : int(stop or len(body)) + 1]
            elif verb == "tree":
                deep = parse_qs(url.query.lower()).get("recursive") == ["true"]
                body = json.dumps([entry(folder, its) for its in path.glob("**/*" if deep else "*")]).encode()
            elif verb == "paths-info":
                names = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
                body = json.dumps(
                    [entry(folder, folder / its) for its in names if (folder / its).exists()]
                ).encode()
            else:
                body = json.dumps({"id": f"some/{dataset}", "sha": COMMIT}).encode()
            self.send_response(status)
            for key, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(key, str(value))
            self.end_headers()
            self.wfile.write(body * (self.command != "HEAD"))

        do_HEAD = do_POST = do_GET

        def log_message(self, *_):
            pass

    return ThreadingHTTPServer(("127.0.0.1", 0), Hub)


FROM_THE_HUB = """
import sys, datasets, dsir
datasets.config.USE_PARQUET_EXPORT = False  # which would ask another host
for name in ("name:tables", "name:lines", "odd"):
    dsir.select(f"hf:some/{name}", model=sys.argv[1], docs=40, out=name.split(":")[-1], quiet=True)
dsir.fit("hf:some/name", target="hf:some/name::test=1", out="model.npz", quiet=True)
try:
    dsir.select("hf:some/other", model=sys.argv[1], docs=40, out="other")
except dsir.DsirError as error:
    print(error)
"""


def test_a_dataset_on_the_hub_is_read_where_it_lies(tmp_path, owner, model):
    with serving(owner) as server:
        threading.Thread(target=server.serve_forever).start()
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "cache"),
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "NO_PROXY": "127.0.0.1",
        }
        command = [sys.executable, "-c", FROM_THE_HUB, model]
        try:
            done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
        finally:
            server.shutdown()
    assert done.returncode == 0, done.stderr
    assert "hf:some/other: Dataset 'some/other' doesn't exist" in done.stdout
    wanted = read(run(tmp_path / "local", owner / "name/lines", model=model, docs=40).out)[1]
    assert [read(tmp_path / config)[1] for config in ("tables", "lines", "odd")] == [wanted] * 3
    inputs = json.loads((tmp_path / "tables/manifest.json").read_text())["inputs"]["pool"]
    assert inputs[0]["path"] == f"hf://datasets/some/name@{COMMIT}/tables/train-0.parquet"
    assert not list(tmp_path.glob("cache/**/*.parquet"))
