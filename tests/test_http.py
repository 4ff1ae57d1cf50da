"""Files on a web server, which listens on loopback."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from helpers import ASTRONOMY, CONTRACTS, POOL, lines_in, mix, records_in, run, table_in
from storing import read, store

from dsir import DsirError, sweep
from dsir.io import paths
from dsir.runtime.executor import Threads

LINES = lines_in(POOL)[:60]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests += 1
        body = server.files.get(urlsplit(self.path).path[1:])
        status = 404 if body is None else 200
        if server.failures:
            status = server.failures.pop()
        if status == 0:
            return  # and hang up
        if status != 200:
            body = b""
        elif wanted := self.headers["Range"]:
            start, stop = wanted.removeprefix("bytes=").split("-")
            status = 206
            body = body[int(start) : int(stop) + 1]
        self.send_response(status)
        for name, value in {**server.headers, "Content-Length": str(len(body))}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr("tenacity.wait_random_exponential.__call__", lambda *_: 0.001)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.files = {"a.jsonl": b"".join(LINES)}
        server.headers = {"Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}
        server.failures = []
        server.requests = 0
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("header", ["Last-Modified", "ETag", None])
def test_a_changed_file_of_the_same_size_gives_its_new_rows(tmp_path, server, model, header):
    def select(lines, day):
        server.files["a.jsonl"] = b"".join(lines)
        server.headers = {header: f"Mon, {day:02d} Jan 2024 00:00:00 GMT"} if header else {}
        return run(tmp_path / "out", f"{server.url}/a.jsonl", model=model, docs=60, overwrite=True)

    first = select(LINES, 1)
    assert select(LINES, 1).manifest == first.manifest
    assert lines_in(select(LINES[::-1], 8).out / "data") == LINES[::-1]


@pytest.mark.parametrize("name", ["p.parquet", "p.jsonl.gz", "p.csv", "p.arrow"])
def test_a_query_is_no_part_of_the_name(tmp_path, server, name):
    records = [{"text": record["text"]} for record in records_in(CONTRACTS)]
    server.files[name] = store(tmp_path / name, records).read_bytes()
    assert read(f"{server.url}/{name}?download=true&v=1.5")[1] == records


def test_urls_with_queries_serve_as_pools_domains_and_targets_with_shares(tmp_path, server):
    server.files["p.parquet"] = store(tmp_path / "p.parquet", records_in(POOL)[::4]).read_bytes()
    server.files["law.jsonl"] = CONTRACTS.read_bytes()
    pool = f"{server.url}/p.parquet?download=true"
    law = f"{server.url}/law.jsonl?download=1"
    result = run(tmp_path / "out", pool, target=[f"{law}=0.7", f"{ASTRONOMY}=0.3"], docs=10, method="dsir")
    assert len(table_in(result.out / "data")) == 10
    assert (result.manifest["targets"][0]["name"], result.manifest["targets"][0]["share"]) == (law, 0.7)
    assert set(mix(tmp_path / "mix", [pool, law], steps=1, repeats=1).weights) == {"p", "law"}


def test_files_for_sharing_have_no_secret_of_a_url(tmp_path, server):
    link = "https://example.org/?key=public"
    records = [{"text": f"{link} {record['text']}"} for record in records_in(POOL)[::2]]
    server.files["p.jsonl"] = store(tmp_path / "p.jsonl", records).read_bytes()
    server.files["law.jsonl"] = CONTRACTS.read_bytes()
    pool, law = (f"{server.url}/{name}.jsonl?token=hunter2" for name in ("p", "law"))
    run(tmp_path / "select", pool, target=law, docs=20)
    sweep(pool, target=law, train_tokens=50_000, steps=1, repeats=2, out=tmp_path / "sweep", quiet=True)
    shared = ("report.html", "config.yaml", "README.md")
    files = [file for name in shared for file in tmp_path.glob(f"*/{name}")]
    assert len(files) == 5
    assert [file for file in files if "hunter2" in file.read_text()] == []
    assert link in (tmp_path / "select/report.html").read_text()


@pytest.mark.parametrize("status", [429, 500, 503])
def test_a_busy_server_is_waited_for_from_the_first_request(server, status):
    server.failures = [status] * 20
    assert len(read(f"{server.url}/a.jsonl")[0]) == len(LINES)


@pytest.mark.parametrize("status", [503, 0])
def test_an_outage_during_a_run_is_waited_out(server, status):
    (file,) = paths.find([f"{server.url}/a.jsonl"]).files
    server.failures = [status] * 20
    with Threads(1), file.open() as opened:
        assert opened.read() == b"".join(LINES)


def test_a_long_outage_is_not_called_a_missing_file(server, monkeypatch):
    monkeypatch.setattr("dsir.stores.client.RETRY_SECONDS", 0.05)
    server.failures = [503] * 10_000
    with pytest.raises(DsirError, match=r"could not be read: 503.*\nRun the same command again"):
        read(f"{server.url}/a.jsonl")


@pytest.mark.parametrize("status", [401, 403])
def test_a_refusal_is_not_retried(server, status):
    (file,) = paths.find([f"{server.url}/a.jsonl"]).files
    server.failures = [status] * 100
    server.requests = 0
    with Threads(1), pytest.raises(DsirError, match=rf"{status}.*\n.*credentials"):
        file.open().read()
    assert server.requests <= 2  # HEAD, and GET for servers that lack it


def test_a_missing_file_is_called_so(server):
    with pytest.raises(DsirError, match="no such file or folder"):
        read(f"{server.url}/b.jsonl?download=true")
