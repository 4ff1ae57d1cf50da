"""Input, output and work in an object store: moto's S3. tests/real_store.py has a real server."""

import json
import logging
import random
import secrets
import socket
from concurrent.futures import ThreadPoolExecutor

import fsspec.config
import pyarrow as pa
import pytest
from helpers import CONTRACTS, POOL, cli, lines_in, mix, records_in, snapshot, table_in, write, write_domains
from hypothesis import given, settings
from hypothesis import strategies as st
from servers import Moto, point_at
from storing import read, store

import dsir
from dsir import DsirError
from dsir.io import paths
from dsir.io.records import Reader
from dsir.io.sidecars import FileInspector
from dsir.runtime.atomic import atomic_write
from dsir.runtime.executor import Threads
from dsir.runtime.output_folder import OutputFolder
from dsir.stores.client import resolve_url
from dsir.stores.url import Url

pytest.importorskip("s3fs")
LINES = lines_in(POOL)[::3]


@pytest.fixture(scope="module")
def server():
    server = Moto()
    with pytest.MonkeyPatch.context() as patch:
        server.client = point_at(patch, server.port)
        yield server
    server.stop()


@pytest.fixture
def bucket(server, monkeypatch):
    monkeypatch.setattr("tenacity.wait_random_exponential.__call__", lambda *_: 0.01)
    server.fault = None
    server.client.mkdir(name := f"b{secrets.token_hex(6)}")
    return f"s3://{name}"


@pytest.fixture
def s3(server):
    return server.client


@pytest.fixture
def pool(tmp_path, s3, bucket):
    """The same files on the disk and at `bucket`/pool."""
    write(tmp_path / "pool/a.jsonl.zst", b"".join(LINES[:150]))
    write(tmp_path / "pool/b/1.json", b"".join(LINES[150:380]))
    store(tmp_path / "pool/b/2.parquet", list(map(json.loads, LINES[380:])))
    s3.put(str(tmp_path / "pool"), f"{bucket}/pool", recursive=True)
    return tmp_path / "pool"


def rows_of(out):
    index = [row | {"source": row["source"].rpartition("/pool/")[2]} for row in table_in(out / "index")]
    return snapshot(out / "data"), index


def fetched(s3, url, folder):
    for name in s3.find(url):
        if "/.work/" not in name:
            write(folder / name.removeprefix(url.removeprefix("s3://") + "/"), s3.cat_file(name))
    return folder


def folder_at(url, seed, overwrite=False):
    run = {"command": "select", "settings": {"seed": seed}, "inputs": {}}
    return OutputFolder(Url(url), Url(url) / ".work", run, overwrite)


@pytest.mark.parametrize("options", [{}, {"shuffle": True, "dedupe": True}], ids=["in order", "shuffled"])
def test_a_store_that_keeps_failing_gives_the_rows_of_a_disk(
    tmp_path, server, s3, bucket, pool, model, tiny_parts, monkeypatch, caplog, options
):
    monkeypatch.setattr("dsir.io.shards.SHARD_BYTES", 100_000)
    monkeypatch.setattr("dsir.io.shards.SMALL_BYTES", 20_000)
    options = options | {"docs": 90, "quiet": True}
    dsir.select(pool, model=model, out=tmp_path / "disk", **options)
    s3.put_file(str(model), f"{bucket}/model.npz")
    rng = random.Random(0)
    enter = Threads.__enter__

    def fail_from_now_on(self):
        server.fault = lambda *_: rng.choices([None, "before", "after"], [8, 1, 1])[0]
        return enter(self)

    monkeypatch.setattr(Threads, "__enter__", fail_from_now_on)
    result = dsir.select(f"{bucket}/pool", model=f"{bucket}/model.npz", out=f"{bucket}/out/", **options)
    server.fault = None
    assert rows_of(fetched(s3, f"{bucket}/out", tmp_path / "store")) == rows_of(tmp_path / "disk")
    assert "Trying again" in caplog.text
    assert str(result.out / "data") == f"{bucket}/out/data"
    assert not s3.find(f"{bucket}/out/.work/spills")


def test_an_outage_ends_a_run_in_bounded_time_and_it_then_resumes(
    tmp_path, server, s3, bucket, pool, model, monkeypatch, caplog
):
    def fail_from_the_first_part_on(method, path):
        if "/data/" in path:
            server.fault = lambda *_: "before"

    monkeypatch.setattr("dsir.stores.client.RETRY_SECONDS", 0.2)
    command = ["select", f"{bucket}/pool", "--model", model, "--docs", 50, "--out", f"{bucket}/out"]
    server.fault = fail_from_the_first_part_on
    failed = cli(*command)
    assert failed.exit_code == 1
    assert f"Error: {bucket}/out/" in failed.stderr
    assert "again to carry on" in failed.stderr
    server.fault = None
    assert not s3.exists(f"{bucket}/out/manifest.json")
    resumed = cli(*command)
    assert f"Scores reused: {len(LINES)}. Scored now: 0." in resumed.stderr
    assert f"Report        {bucket}/out/report.html" in resumed.stdout
    assert "already holds this run" in cli(*command).stderr
    dsir.select(pool, model=model, docs=50, out=tmp_path / "disk", quiet=True)
    assert rows_of(fetched(s3, f"{bucket}/out", tmp_path / "store")) == rows_of(tmp_path / "disk")


def test_an_object_is_known_by_its_etag(tmp_path, s3, bucket, model, monkeypatch, caplog):
    monkeypatch.setattr("dsir.io.shards.SMALL_BYTES", 100)
    caplog.set_level(logging.INFO, "dsir")
    options = {"model": model, "out": tmp_path / "out", "work_dir": f"{bucket}/work", "quiet": True}
    s3.pipe(
        {f"{bucket}/pool/a.jsonl": b"".join(LINES[:30]), f"{bucket}/pool/b.jsonl": b"".join(LINES[30:50])}
    )
    dsir.score(f"{bucket}/pool", **options)
    s3.pipe_file(f"{bucket}/pool/b.jsonl", b"".join(LINES[30:50][::-1]))
    dsir.score(f"{bucket}/pool", overwrite=True, **options)
    assert f"its pool differs in {bucket}/pool/b.jsonl." in caplog.text
    assert "Scores reused: 30. Scored now: 20." in caplog.text


def test_an_object_that_changes_while_it_is_read_is_refused(s3, bucket):
    s3.pipe_file(name := f"{bucket}/a.jsonl", b"a" * 400_000)
    with Threads(1), paths.find([name]).files[0].open() as file:
        assert file.read(3) == b"aaa"
        s3.pipe_file(name, b"b" * 400_000)
        with pytest.raises(DsirError, match="changed during the run"):
            file.read()


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.integers(0, 70_000), st.integers(0, 30_000)), max_size=6), st.integers(0, 60_000)
)
def test_an_object_reads_as_a_file_does(reads, stop):
    data = random.Random(0).randbytes(60_000)
    url = Url("memory://ranges/object")
    url.write_bytes(data)
    with pytest.MonkeyPatch.context() as patch, paths.find([url.text]).files[0].open(stop) as file:
        patch.setattr("dsir.stores.ranges._MIN_RANGE", 100)
        for start, size in reads:
            assert (file.seek(start), file.read(size)) == (start, data[start : start + size])


@pytest.mark.parametrize(
    "name",
    ["", "/", "/en", "/en/0.jsonl", "/*", "/**/*.jsonl", "/e?/[01].*", "/saved", "/**", "/*/", "/.c*/*"],
)
def test_a_name_finds_the_same_files_as_on_a_disk(tmp_path, s3, bucket, name):
    for file in (
        "en/0.jsonl",
        "en/1.jsonl.zst",
        "en-2/0.jsonl",
        "en/README.md",
        ".cache/9.jsonl",
        "e s+.jsonl",
    ):
        write(tmp_path / file, LINES[0])
    write(tmp_path / "en/stats.json", b'{"rows": 2}')
    write(tmp_path / "saved/dataset_info.json", b"{}")
    write(tmp_path / "saved/state.json", b'{"_data_files": [{"filename": "data-0.arrow"}]}')
    for file in ("saved/data-0.arrow", "saved/cache-0.arrow"):
        store(tmp_path / file, [json.loads(LINES[1])])
    s3.put(str(tmp_path), f"{bucket}/pool", recursive=True)
    s3.call_s3("put_object", Bucket=bucket[5:], Key="pool/en/")  # as a console makes for a folder
    s3.pipe_file(f"{bucket}/pool-old/0.jsonl", LINES[0])

    def files_in(root):
        files = paths.find([root + name], FileInspector(Reader())).files
        return [(file.name.removeprefix(root), file.size) for file in files]

    assert files_in(f"{bucket}/pool") == files_in(str(tmp_path))


def test_every_command_reads_and_writes_a_store(tmp_path, s3, bucket):
    s3.put(str(write_domains(tmp_path / "pool", web=300, code=900)), pool := f"{bucket}/pool", recursive=True)
    target = f"{pool}/code.jsonl"
    model = dsir.fit(pool, target={target: 1}, method="dsir", out=f"{bucket}/m.npz", quiet=True).out
    assert s3.ls(bucket) == [f"{bucket[5:]}/{name}" for name in ("m.config.yaml", "m.npz", "pool")]
    assert dsir.explain(model).targets[0]["raising"][0]["ngram"].startswith("code")
    for part in ("1/2", "2/2"):
        dsir.score(pool, model=model, part=part, out=f"{bucket}/scores", quiet=True)
    # The target is a part of the pool.
    dsir.select(
        pool,
        model=model,
        scores=f"{bucket}/scores",
        docs=40,
        decontaminate=False,
        out=tmp_path / "out",
        quiet=True,
    )
    assert {row["meta"]["domain"] for row in records_in(tmp_path / "out/data")} == {"code"}
    result = dsir.report(
        tmp_path / "out/data", pool=pool, target=f"{target}=1", out=f"{bucket}/report", quiet=True
    )
    assert (
        json.loads(s3.cat_file(f"{bucket}/report/report.json"))["kl_reduction"]
        == result.report["kl_reduction"]
    )
    weights = dsir.mix(pool, steps=10, repeats=1, out=f"{bucket}/mix", quiet=True).out / "weights.json"
    dsir.blend(pool, weights=weights, tokens="5K", by_domain=True, out=f"{bucket}/blend", quiet=True)
    assert f"{bucket}/blend/data/web/" in dsir.export(f"{bucket}/blend/weights.json", to="levanter")
    assert set(lines_in(fetched(s3, f"{bucket}/blend", tmp_path / "blend") / "data/web")) < set(
        lines_in(tmp_path / "pool/web.jsonl")
    )


def test_a_blend_is_repeated_and_tokenized_in_a_store_as_on_a_disk(tmp_path, s3, bucket, byte_pairs):
    weights = write(tmp_path / "weights.json", [{"code": 0.4, "forum": 0.6}])
    s3.put(str(byte_pairs), f"{bucket}/model/tokenizer.json")
    options = {"weights": weights, "tokens": "20K", "validation": 2, "quiet": True}
    dsir.blend(POOL, tokenizer=f"{bucket}/model", out=f"{bucket}/first", **options)
    assert cli("blend", "--config", f"{bucket}/first/config.yaml", "--out", f"{bucket}/blend").exit_code == 0
    dsir.blend(POOL, tokenizer=byte_pairs, out=tmp_path / "blend", **options)
    for place in (bucket, tmp_path):
        dsir.tokenize(f"{place}/blend", to="megatron", out=f"{place}/tokens", quiet=True)
    copy = fetched(s3, f"{bucket}/tokens", tmp_path / "copy")
    for top in ("data", "validation"):
        assert snapshot(copy / top) == snapshot(tmp_path / "tokens" / top) != {}
    on_disk = dsir.export(tmp_path / "tokens", to="megatron")
    assert dsir.export(f"{bucket}/tokens", to="megatron") == on_disk.replace(str(tmp_path), bucket)


def test_a_selection_in_a_store_is_updated(tmp_path, s3, bucket):
    lines = [json.dumps({"text": f"row {k}", "score": k % 2}).encode() + b"\n" for k in range(12)]
    options = {"score_field": "score", "min_score": 1, "out": f"{bucket}/out", "quiet": True}
    s3.pipe_file(f"{bucket}/pool/a.jsonl", b"".join(lines[:8]))
    dsir.select(f"{bucket}/pool", **options)
    s3.pipe_file(f"{bucket}/pool/b.jsonl", b"".join(lines[4:]))
    dsir.select(f"{bucket}/pool", update=True, **options)
    parts = [s3.cat_file(name) for name in s3.find(f"{bucket}/out/data")]
    assert parts == [b"".join(lines[1:8:2]), b"".join(lines[9::2])]
    s3.pipe_file(f"{bucket}/pool/a.jsonl", b"".join(lines[7::-1]))
    with pytest.raises(DsirError, match=r"pool/a\.jsonl"):
        dsir.select(f"{bucket}/pool", update=True, **options)


@pytest.mark.parametrize(
    ("pool_name", "out", "message"),
    [
        ("{}/none", "{}/out", "none: no such file or folder"),
        ("{}/pool/*.csv", "{}/out", "matches nothing"),
        ("{}/pool", "{}/pool/out", "overlaps the input"),
        ("{}/pool/*.jsonl", "{}", "overlaps the input"),
        ("{}/*/*/*.jsonl", "{}/out", "overlaps the input"),
        ("{}/pool", "{}/other", "not empty: it holds deep"),
        ("{}/pool", "{}/other/deep/b.jsonl", "is a file"),
        ("{}/pool", "s3://no-such-bucket/out", "in no bucket that exists"),
        ("s4://pool", "{}/out", "Protocol not known"),
    ],
)
def test_a_wrong_path_is_refused_and_nothing_is_written(s3, bucket, model, pool_name, out, message):
    s3.pipe({f"{bucket}/pool/a.jsonl": LINES[0], f"{bucket}/other/deep/b.jsonl": LINES[0]})
    done = cli("select", pool_name.format(bucket), "--model", model, "--docs", 1, "--out", out.format(bucket))
    assert (done.exit_code, len(s3.find(bucket))) == (1, 2)
    assert message in done.stderr


def test_a_store_that_does_not_answer_is_not_waited_for_at_the_start(tmp_path, server, model, monkeypatch):
    with socket.socket() as silent:  # holds a port, but does not listen on it
        silent.bind(("127.0.0.1", 0))
        point_at(monkeypatch, silent.getsockname()[1])
        with pytest.raises(DsirError, match=r"(?s)s3://some/pool could not be read.*Check the address"):
            dsir.score("s3://some/pool", model=model, out=tmp_path)
    point_at(monkeypatch, server.port)


def test_a_failed_write_leaves_no_object(s3, bucket):
    def write_half():
        with atomic_write(Url(f"{bucket}/part")) as file:
            file.write(b"half")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_half()
    assert not s3.find(bucket)


@pytest.fixture
def short_lease(monkeypatch):
    monkeypatch.setattr("dsir.runtime.locks.BEAT_SECONDS", 0.03)
    monkeypatch.setattr("dsir.runtime.locks.LEASE_SECONDS", 5)


def test_a_live_run_keeps_others_out_but_not_its_copies(bucket, short_lease):
    with folder_at(bucket, 0), folder_at(bucket, 0):
        with pytest.raises(DsirError, match="holds another run"), folder_at(bucket, 1):
            pass
        with pytest.raises(DsirError, match="Another run is writing"), folder_at(bucket, 1, overwrite=True):
            pass
    with folder_at(bucket, 1, overwrite=True) as folder:
        folder.finish(folder.manifest({}))
        assert folder.finished()["settings"] == {"seed": 1}


def test_a_run_that_slept_through_a_takeover_can_change_nothing(s3, bucket, short_lease, monkeypatch):
    monkeypatch.setattr("dsir.runtime.locks.LEASE_SECONDS", 0.1)
    with monkeypatch.context() as patch:
        patch.setattr("dsir.runtime.locks.StoreLease._beat", lambda _: None)
        asleep = folder_at(bucket, 0).__enter__()
        asleep.begin(["data/part"])
    with folder_at(bucket, 1, overwrite=True) as folder:
        folder.begin(["data/part"])
        (folder.path / "data/part").write_bytes(b"new")
        folder.finish({})
    before = s3.cat(s3.find(bucket))
    for change in (
        lambda: (asleep.path / "data/part").write_bytes(b"old"),
        lambda: asleep.begin([]),
        lambda: asleep.finish({}),
    ):
        with pytest.raises(DsirError, match="taken over"):
            change()
    assert s3.cat(s3.find(bucket)) == before


def test_of_runs_that_start_together_one_gets_the_folder(s3, bucket, short_lease):
    def claim(seed):
        try:
            return folder_at(bucket, seed).__enter__()
        except DsirError:
            return None

    with ThreadPoolExecutor(4) as threads:
        (winner,) = filter(None, threads.map(claim, range(4)))
    assert winner.manifest({})["settings"] == json.loads(s3.cat_file(f"{bucket}/run.json"))["settings"]
    winner.__exit__(None, None, None)


def test_a_file_url_is_a_path(tmp_path, model):
    result = dsir.score(f"file://{CONTRACTS}", model=f"file://{model}", out=f"file://{tmp_path}", quiet=True)
    assert (result.out, result.manifest["inputs"]["pool"][0]["path"]) == (tmp_path, str(CONTRACTS))


def test_an_object_of_unknown_size_is_not_taken_for_an_empty_one(monkeypatch):
    info = {"name": "stream.jsonl", "type": "file", "size": None}
    monkeypatch.setattr("fsspec.implementations.memory.MemoryFileSystem.info", lambda *_: info)
    with pytest.raises(DsirError, match="has no size"):
        paths.find(["memory://stream.jsonl"])


def test_a_copy_that_fails_leaves_the_record_of_one_that_got_further(s3, bucket, short_lease):
    with folder_at(bucket, 0) as first:
        late = folder_at(bucket, 0).__enter__()
        first.begin(["data/part"])
        late.__exit__(None, DsirError(), None)
    assert json.loads(s3.cat_file(f"{bucket}/run.json"))["outputs"] == ["data/part"]


@pytest.mark.parametrize("name", ["w[1]", "w?", "w*", "w::1"])
def test_a_folder_in_a_store_is_never_taken_for_a_pattern(s3, bucket, name):
    keys = [f"{name}/x/a.jsonl", f"{name}/x/deep/b[0].jsonl", "w1/x/keep.jsonl", f"{name}/x2/keep.jsonl"]
    for key in keys:
        s3.call_s3("put_object", Bucket=bucket[5:], Key=key, Body=json.dumps({"text": key}).encode())
    assert read(f"{bucket}/{name}/x")[0] == keys[:2]
    if "*" not in name:
        assert read(f"{bucket}/{name}/x/*.jsonl")[0] == keys[:1]
    Url(f"{bucket}/{name}/x").clear()
    assert sorted(s3.find(bucket)) == sorted(f"{bucket[5:]}/{key}" for key in keys[2:])


def test_domains_below_a_name_with_brackets_are_found_again_by_blend(tmp_path, s3, bucket):
    for path in write_domains(tmp_path / "pool", web=300, code=900).iterdir():
        s3.pipe_file(f"{bucket}/v[1]/{path.name}", path.read_bytes())
        s3.pipe_file(f"{bucket}/v1/{path.name}", LINES[0])
    named = {name: f"{bucket}/v[1]/{name}.jsonl" for name in ("web", "code")}
    assert set(mix(tmp_path / "top", f"{bucket}/v[1]", steps=1, repeats=1).weights) == set(named)
    weights = mix(tmp_path / "mix", None, domain=named, steps=1, repeats=1).out / "weights.json"
    dsir.blend(weights=weights, tokens="5K", out=tmp_path / "blend", quiet=True)
    assert {row["meta"]["domain"] for row in records_in(tmp_path / "blend/data")} == set(named)


def test_a_delta_table_in_a_store_gives_its_live_rows(tmp_path, s3, bucket):
    write_deltalake = pytest.importorskip("deltalake").write_deltalake
    for text in ("old", "new"):
        table = pa.table({"text": [text], "lang": ["e n"]})
        write_deltalake(tmp_path / "t", table, mode="overwrite", partition_by=["lang"])
    s3.put(str(tmp_path / "t"), f"{bucket}/t", recursive=True)
    for name in ("t", "t/*/*.parquet", "t/lang=e%20n"):
        assert read(f"{bucket}/{name}")[1] == [{"text": "new", "lang": "e n"}]


def test_missing_keys_are_answered_with_the_way_to_anonymous_access(s3, bucket, monkeypatch):
    from botocore.exceptions import NoCredentialsError

    async def without_keys(*_, **__):
        raise NoCredentialsError

    s3.pipe_file(f"{bucket}/a.jsonl", LINES[0], ACL="public-read")
    with monkeypatch.context() as patch:
        patch.setattr("s3fs.S3FileSystem._call_s3", without_keys)
        with pytest.raises(DsirError, match="FSSPEC_S3_ANON=true"):
            read(f"{bucket}/a.jsonl")
    monkeypatch.setitem(fsspec.config.conf, "s3", {})
    fsspec.config.set_conf_env(fsspec.config.conf, {"FSSPEC_S3_ANON": "true"})
    assert resolve_url(bucket)[0].anon
    assert read(f"{bucket}/a.jsonl")[1] == [json.loads(LINES[0])]
