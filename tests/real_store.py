"""Against a real S3 server. `make store` installs SeaweedFS and runs these; DSIR_POOL names a larger pool."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from helpers import CONTRACTS, POOL, lines_in, snapshot, table_in, write
from servers import Seaweed, kill_node, point_at, two_nodes, until

COPIES = 6


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Seaweed(os.environ["WEED"], tmp_path_factory.mktemp("seaweed"))
    server.start()
    try:
        until(server.answers)
        sockets = psutil.Process(server.process.pid).net_connections()
        assert {socket.laddr.ip for socket in sockets if not socket.raddr} == {"127.0.0.1"}
        yield server
    finally:
        server.kill()


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pool")
    data = b"".join(
        lines_in(Path(os.environ["DSIR_POOL"])) if "DSIR_POOL" in os.environ else lines_in(POOL) * 20
    )
    for k in range(COPIES):
        write(folder / (f"{k}.jsonl.zst" if k % 2 else f"{k}.jsonl"), data)
    return folder


@pytest.fixture(scope="module")
def s3(server, pool):
    with pytest.MonkeyPatch.context() as patch:
        client = point_at(patch, server.port)

        def made():
            with suppress(OSError):
                client.mkdirs("bucket", exist_ok=True)
                return client.put(f"{pool}/", "bucket/pool", recursive=True)

        until(made)  # the server fails requests for its first seconds
        yield client


@pytest.fixture(scope="module")
def wanted(pool, tmp_path_factory):
    select(pool, out := tmp_path_factory.mktemp("threads"))
    return rows_of(out)


def select(pool, out, *flags, check=True):
    command = ["select", pool, "--target", CONTRACTS, "--fraction", "0.3", "--shuffle", "--out", out, *flags]
    done = subprocess.run([sys.executable, "-m", "dsir_cli", *command], capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    assert not (check and done.returncode), done.stderr[-2000:]
    return done


def rows_of(out):
    index = [row | {"source": os.path.basename(row["source"])} for row in table_in(out / "index")]
    return snapshot(out / "data"), index


def fetched(s3, name, folder):
    for part in ("data", "index"):
        s3.get(f"bucket/{name}/{part}", str(folder / part), recursive=True)
    return rows_of(folder)


@pytest.mark.parametrize(("sign", "count"), [("ledger", 6), ("spills", 2)], ids=["scoring", "writing"])
def test_a_run_outlasts_a_restart_of_the_server(server, s3, wanted, tmp_path, sign, count):
    with ThreadPoolExecutor(1) as background:
        run = background.submit(select, "s3://bucket/pool", f"s3://bucket/{sign}", "--workers", "1")
        until(lambda: run.done() or len(s3.find(f"bucket/{sign}/.work/{sign}")) >= count)
        server.kill()
        server.start()
        assert "Trying again" in run.result().stderr
    assert fetched(s3, sign, tmp_path) == wanted


def test_a_cluster_that_loses_a_node_selects_from_the_store(s3, wanted, tmp_path):
    with two_nodes() as (address, node), ThreadPoolExecutor(1) as background:
        run = background.submit(select, "s3://bucket/pool", "s3://bucket/ray", "--address", address)
        until(lambda: run.done() or len(s3.find("bucket/ray/.work/spills")) >= 1, 300)
        assert not run.done(), run.result()
        kill_node(node)
        run.result()
    assert fetched(s3, "ray", tmp_path) == wanted


def test_of_two_runs_that_start_together_one_gets_the_folder(s3, wanted, tmp_path):
    with ThreadPoolExecutor(2) as both:
        runs = both.map(
            lambda seed: select("s3://bucket/pool", "s3://bucket/race", "--seed", seed, check=False), "01"
        )
        codes = [run.returncode for run in runs]
    assert sorted(codes) == [0, 1]
    assert (fetched(s3, "race", tmp_path) == wanted) == (codes[0] == 0)
