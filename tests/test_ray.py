"""--executor ray: a cluster of two nodes on loopback, and a Ray of the run's own."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from functools import partial

import datasets
import psutil
import pytest
from helpers import CONTRACTS, POOL, cli, lines_in, records_in, snapshot, write
from servers import alive, free_ports, kill_node, two_nodes, until

import dsir
from dsir import DsirError
from dsir.corpus import paths, shards
from dsir.jobs.running import executor_of
from dsir.runtime.executor import in_order

pytest.importorskip("ray")


def test_a_cluster_gives_the_bytes_of_threads_whatever_it_loses(tmp_path, model, monkeypatch, subtests):
    """One test, since a cluster takes long to start."""
    import ray

    from dsir.runtime import cluster

    monkeypatch.setattr("dsir.corpus.shards.SHARD_BYTES", 100_000)
    monkeypatch.setattr("dsir.corpus.shards.SMALL_BYTES", 20_000)
    monkeypatch.setattr("dsir.jobs.passes.copies.PARTITION_ROWS", 700)
    monkeypatch.setattr("dsir.jobs.passes.copies.BLOCK_ROWS", 500)
    monkeypatch.chdir(tmp_path)  # which is not the workers' folder
    options = {"target": CONTRACTS, "docs": 300, "dedupe": True, "exclude": CONTRACTS, "quiet": True}
    plan = shards.plan(paths.find([str(POOL)])[0])
    with two_nodes() as (address, node), cluster.private():
        ray.init(address, log_to_driver=False)
        try:
            with subtests.test("a node is lost"):
                real, results = cluster._outcome, []

                def outcome(reference, failure):
                    results.append(failure.partition(" ")[0])
                    if results.count("Scoring") == 3 and alive([node]):
                        kill_node(node)
                    return real(reference, failure)

                monkeypatch.setattr(cluster, "_outcome", outcome)
                dsir.select(POOL, out="ray", address=address, **options)
                dsir.select(POOL, out="threads", **options)
                assert snapshot(tmp_path / "ray") == snapshot(tmp_path / "threads")
                assert not alive([node])
            with subtests.test("a Dataset"):
                rows = datasets.Dataset.from_list(records_in(POOL)).shuffle(seed=0)
                for out, where in (("held/ray", address), ("held/threads", None)):
                    dsir.select(rows, model=model, docs=50, out=out, address=where, quiet=True)
                assert snapshot(tmp_path / "held/ray") == snapshot(tmp_path / "held/threads")
            with subtests.test("the other commands"):
                write(tmp_path / "weights.json", b'{"code": 0.5, "astronomy": 0.5}')
                for job in (
                    partial(dsir.report, "ray/data", pool=POOL, target=CONTRACTS),
                    partial(dsir.blend, POOL, weights="weights.json", tokens="20K"),
                    partial(dsir.mix, POOL, steps=5, repeats=1),
                ):
                    outs = [
                        job(out=f"{job.func.__name__}_{its}", executor=its, quiet=True).out
                        for its in ("ray", "local")
                    ]
                    assert snapshot(outs[0]) == snapshot(outs[1])
            with subtests.test("bad input"):
                bad = write(tmp_path / "bad.jsonl", lines_in(POOL)[0] + b"{\n")
                with pytest.raises(DsirError, match=r"(?s)^bad\.jsonl, line 2: .*--on-error skip"):
                    dsir.score(bad.name, model=model, out="bad", executor="ray", quiet=True)
            with (
                subtests.test("a task that fails for good"),
                executor_of("ray", None, None, True) as executor,
                pytest.raises(DsirError, match=r"Scoring failed on .*astronomy\.jsonl\. TypeError"),
            ):
                in_order(executor.map(divmod, plan[:1], "Scoring"))
            with (
                subtests.test("a folder that is not shared"),
                executor_of("ray", None, None, True) as executor,
            ):
                monkeypatch.setattr("pathlib.Path.mkdir", lambda *_, **__: None)
                with pytest.raises(DsirError, match=r"cannot see .*elsewhere"):
                    in_order(executor.sharing(tmp_path / "elsewhere").map(divmod, plan[:1], "Scoring"))
            assert ray.is_initialized()
        finally:
            ray.shutdown()


def test_a_ray_of_the_runs_own_is_private_and_dies_with_it(tmp_path, model):
    pool = write(tmp_path / "pool.jsonl", b"".join(lines_in(POOL)))
    command = ["score", pool, "--model", model, "--out", tmp_path / "out", "--workers", "1"]
    with subprocess.Popen(
        [sys.executable, "-m", "dsir_cli", *command, "--executor", "ray"], stderr=-3
    ) as run:

        def family():
            with suppress(psutil.NoSuchProcess):
                found = alive(psutil.Process(run.pid).children(recursive=True))
                return any("ray::" in " ".join(its.cmdline()) for its in found) and found

        processes = until(family)
        os.kill(run.pid, signal.SIGSTOP)
        try:
            listening = [c for its in processes for c in its.net_connections() if c.status == "LISTEN"]
            assert {its.laddr.ip.removeprefix("::ffff:") for its in listening} == {"127.0.0.1"}
            assert not [its for its in processes if any("dashboard.py" in word for word in its.cmdline())]
        finally:
            run.kill()
    until(lambda: not alive(processes), 20)
    assert json.loads(cli(*command, "--json").stdout)["documents"]["read"] == len(lines_in(POOL))


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--address 127.0.0.1:{}", 1, "No Ray answers"),
        ("--address 127.0.0.1:{} --executor local", 2, "--address is for --executor ray"),
        ("--executor ray --workers 0", 2, "--workers must be"),
    ],
)
def test_a_wrong_flag_fails_at_once(tmp_path, model, flags, status, message):
    done = cli("score", POOL, "--model", model, "--out", tmp_path, *flags.format(*free_ports(1)).split())
    assert (done.exit_code, os.listdir(tmp_path)) == (status, [])
    assert message in done.stderr
