"""The manual's page from a crawl to a quality corpus runs as it is written."""

import json
import re
import shlex
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import numpy as np
import pytest
from helpers import ROOT, cli, prose, records_in, topic_text, write

import dsir


def crawl(rng, count):
    """Pages whose `edu` is how many fifths of their text are a lesson. Those on science have the most."""
    rows = []
    for topic in rng.choice(["science", "sport"], count).tolist():
        edu = int(rng.integers(6 if topic == "science" else 3))
        facts = topic_text(rng, "fact", 12 * edu + 1, 100)
        text = f"{'lesson ' * edu}{facts} {topic_text(rng, 'ad', 61 - 12 * edu, 100)}"
        rows.append({"text": text, "language": str(rng.choice(["en", "de"], p=[0.8, 0.2])), "topic": topic})
    return rows


def rating(row):
    return row["text"].count("lesson")


class Rater(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        answer = str(rating({"text": body["messages"][0]["content"]}))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": answer}}]}).encode())

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64


@pytest.fixture
def rater(monkeypatch):
    with Server(("127.0.0.1", 0), Rater) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("LLM_URL", f"http://127.0.0.1:{server.server_port}/v1")
        monkeypatch.setenv("LLM_MODEL", "rater")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield
        server.shutdown()


def test_the_page_leads_from_a_crawl_to_its_best_pages(tmp_path, monkeypatch, rater):
    rng = np.random.default_rng(0)
    rows = crawl(rng, 800)
    question = prose(rng, 20)
    leak = next(row for row in rows if rating(row) == 5 and row["language"] == "en")
    leak["text"] += f" {question}"
    write(tmp_path / "crawl/0.jsonl.zst", rows)
    write(tmp_path / "next-crawl/0.jsonl.zst", next_rows := crawl(rng, 200))
    write(tmp_path / "evals/test.jsonl", [{"question": question}])
    monkeypatch.chdir(tmp_path)

    page = (ROOT / "docs/quality-corpus.md").read_text("utf-8")
    for language, block in re.findall(r"```(sh|python)\n(.*?)```", page, re.DOTALL):
        if language == "python":
            exec(block, {})
            continue
        for line in block.replace("20K", "300").splitlines():
            result = cli(*shlex.split(line)[1:])
            assert result.exit_code == 0, (line, result.stderr)

    assert len(records_in(tmp_path / "labelled.jsonl")) == 300
    selected = records_in(tmp_path / "edu/data")
    assert {row["language"] for row in selected} == {"en"}
    assert np.mean(list(map(rating, selected))) > 4.3
    assert not any(question in row["text"] for row in selected)
    assert {row["topic"] for row in selected} == {"science"}
    topics = Counter(row["topic"] for row in records_in(tmp_path / "edu-by-topic/data"))
    assert topics["sport"] == pytest.approx(topics["science"], rel=0.25)
    scores = dsir.Model("edu.npz").score([row["text"] for row in next_rows])
    wanted = [
        row for row, score in zip(next_rows, scores, strict=True) if score >= 1.9 and row["language"] == "en"
    ]
    assert records_in(tmp_path / "edu-next/data") == wanted
