"""--executor ray: a cluster of two nodes on loopback, and a Ray of the run's own."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import datasets
import psutil
import pytest
from helpers import CONTRACTS, POOL, cli, lines_in, records_in, snapshot, write
from servers import SECOND_NODE_BYTES, alive, describe_worker, free_ports, kill_node, two_nodes, until

import dsir
from dsir import DsirError
from dsir.commands.run import executor_of
from dsir.io import paths, shards
from dsir.runtime.executor import in_order

pytest.importorskip("ray")


def test_a_cluster_gives_the_bytes_of_threads_whatever_it_loses(
    tmp_path, model, byte_pairs, monkeypatch, subtests
):
    """One test, since a cluster takes long to start."""
    import ray

    from dsir.runtime import ray_executor

    monkeypatch.setattr("dsir.io.shards.SHARD_BYTES", 100_000)
    monkeypatch.setattr("dsir.io.shards.SMALL_BYTES", 20_000)
    monkeypatch.setattr("dsir.pipeline.sketch_blocks.BLOCK_HASHES", 2_000)
    monkeypatch.setattr("dsir.pipeline.cutoff_search.TASK_DOCUMENTS", 500)
    monkeypatch.chdir(tmp_path)  # which is not the workers' folder
    options = {"target": CONTRACTS, "docs": 300, "dedupe": True, "exclude": CONTRACTS, "quiet": True}
    plan = shards.plan_shards(paths.find([str(POOL)])[0])
    with two_nodes() as (address, node):
        ray.init(address, log_to_driver=False)
        try:
            with subtests.test("a task reserves memory, and has the user's proxy"):
                for workers, reserved in ((None, SECOND_NODE_BYTES), (1, None)):
                    with executor_of("ray", None, workers, True) as executor:
                        descriptions = in_order(executor.map(describe_worker, plan[:1], "Asking"))
                    assert descriptions == [(reserved, os.environ.get("http_proxy"))]
            with subtests.test("tokens, validation rows and an update"):
                weights = write(tmp_path / "weights.json", [{"code": 1, "forum": 1}])
                files = sorted(POOL.iterdir())
                for name, where in (("on-ray", {"address": address}), ("here", {})):
                    counted = {"tokenizer": byte_pairs, "quiet": True, **where}
                    dsir.blend(
                        POOL, weights=weights, tokens="30K", validation=2, out=f"{name}-blend", **counted
                    )
                    dsir.tokenize(f"{name}-blend", to="megatron", out=f"{name}-tokens", **counted)
                    for pool in (files[:3], files):
                        dsir.select(
                            pool, model=model, min_score=0, update=True, out=f"{name}-updated", **counted
                        )
                assert snapshot(Path("on-ray-blend")) == snapshot(Path("here-blend"))
                assert snapshot(Path("on-ray-updated")) == snapshot(Path("here-updated"))
                assert snapshot(Path("on-ray-tokens/data/on-ray-blend")) == snapshot(
                    Path("here-tokens/data/here-blend")
                )
            with subtests.test("a node is lost"):
                real = ray_executor._result_of
                results = []

                def result_of(reference, failure):
                    results.append(failure.partition(" ")[0])
                    if results.count("Scoring") == 3 and alive([node]):
                        kill_node(node)
                    return real(reference, failure)

                monkeypatch.setattr(ray_executor, "_result_of", result_of)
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
                by_labels = {"labels": POOL, "label_field": "meta.domain", "label": "code"}
                for job in (
                    partial(dsir.report, "ray/data", pool=POOL, target=CONTRACTS),
                    partial(dsir.blend, POOL, weights="weights.json", tokens="20K"),
                    partial(dsir.sample, POOL, docs=50, where="text ~ the"),
                    partial(dsir.select, POOL, **by_labels, docs=50, per="meta.domain", where="text ~ the"),
                    partial(dsir.mix, POOL, steps=5, repeats=1),
                ):
                    outs = [
                        job(out=f"{job.func.__name__}_{name}", executor=name, quiet=True).out
                        for name in ("ray", "local")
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


# Every Python process loads this. It notes the hosts that the process asks for, and refuses all others
# than this machine, so that a fault in dsir fails the test without a request going out.
GUARD = """
import os, sys

def guard(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in (None, "localhost", "127.0.0.1", "::1"):
        with open(os.path.join(os.path.dirname(__file__), "refused"), "a") as file:
            print(host, file=file)
        raise OSError("only loopback is allowed")

sys.addaudithook(guard)
"""


def test_a_ray_of_the_runs_own_is_private_and_dies_with_it(tmp_path, model):
    pool = write(tmp_path / "pool.jsonl", b"".join(lines_in(POOL)))
    command = ["score", pool, "--model", model, "--out", tmp_path / "out", "--workers", "1"]
    guard = write(tmp_path / "guard/sitecustomize.py", GUARD.encode()).parent
    refused = write(guard / "refused", b"")
    variables = {name: value for name, value in os.environ.items() if "WINDOWS_OR_OSX" not in name}
    variables["PYTHONPATH"] = os.pathsep.join([str(guard), *sys.path])
    # dsir's settings must win over these.
    variables |= {"NO_PROXY": "*", "no_proxy": "*", "RAY_USAGE_STATS_ENABLED": "1"}
    with subprocess.Popen(
        [sys.executable, "-m", "dsir_cli", *command, "--executor", "ray"],
        env=variables,
        stderr=subprocess.DEVNULL,
    ) as run:

        def family():
            with suppress(psutil.NoSuchProcess):
                children = alive(psutil.Process(run.pid).children(recursive=True))
                return any("ray::" in " ".join(child.cmdline()) for child in children) and children

        processes = until(family)
        os.kill(run.pid, signal.SIGSTOP)
        try:
            listening = [c for child in processes for c in child.net_connections() if c.status == "LISTEN"]
            assert {c.laddr.ip.removeprefix("::ffff:") for c in listening} == {"127.0.0.1"}
            (api_server,) = [child for child in processes if "/dashboard.py" in " ".join(child.cmdline())]
            (logs,) = [
                word.partition("=")[2] for word in api_server.cmdline() if word.startswith("--log-dir")
            ]
            # The API server says this once it has tried to learn which cloud it runs in.
            until(lambda: "Usage reporting is disabled" in Path(logs, "dashboard.log").read_text())
            assert refused.read_text() == ""
        finally:
            run.kill()
    until(lambda: not alive(processes), 20)
    assert json.loads(cli(*command, "--json").stdout)["documents"]["read"] == len(lines_in(POOL))


def test_a_ray_that_cannot_start_says_why(tmp_path, model, monkeypatch):
    write(tmp_path / "broken/ray.py", b"def init(*_, **__):\n    raise Exception('No room\\nin /dev/shm.')")
    monkeypatch.syspath_prepend(tmp_path / "broken")  # this process keeps the real Ray, which it has imported
    done = cli("score", POOL, "--model", model, "--out", tmp_path / "out", "--executor", "ray")
    assert done.exit_code == 1
    assert "Ray could not be started: No room in /dev/shm.\nUse --executor local" in done.stderr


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
