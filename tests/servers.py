"""S3 servers and Ray clusters for the tests. All listen on loopback and contact no other host."""

import json
import logging
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress

import psutil

from dsir.runtime import local_ray

# Drivers read this when they import Ray, and then keep to loopback.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"

KEY = "dummy"


def point_at(monkeypatch, port):
    """Point every S3 client at the loopback `port`, with dummy keys, and return a client."""
    import s3fs

    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    settings = {"ACCESS_KEY_ID": KEY, "SECRET_ACCESS_KEY": KEY, "DEFAULT_REGION": "us-east-1"}
    settings |= {
        "CONFIG_FILE": os.devnull,
        "SHARED_CREDENTIALS_FILE": os.devnull,
        "EC2_METADATA_DISABLED": "true",
    }
    # botocore's own retries would hide dsir's.
    for name, value in (settings | {"ENDPOINT_URL": f"http://127.0.0.1:{port}", "MAX_ATTEMPTS": "1"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    s3fs.S3FileSystem.clear_instance_cache()
    return s3fs.S3FileSystem(use_listings_cache=False)


def free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [bound.getsockname()[1] for bound in sockets]


def until(condition, seconds=90):
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end, "waited in vain"
        time.sleep(0.02)
    return result


def alive(processes):
    running = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                running.append(process)
    return running


class Moto:
    """`fault` may answer a request with a 503: "before" it is carried out, or "after"."""

    def __init__(self):
        from moto.server import create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.fault = None
        self._app = create_backend_app("s3")
        self._lock = threading.Lock()
        self._server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        self.port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def stop(self):
        self._server.shutdown()

    def _answer(self, environ, start_response):
        when = self.fault and self.fault(environ["REQUEST_METHOD"], environ["PATH_INFO"])
        with self._lock:  # moto's conditional writes are not atomic
            if not when:
                return list(self._app(environ, start_response))
            if when == "after":
                list(self._app(environ, lambda *_: None))
        start_response("503 Service Unavailable", [("Content-Length", "0")])
        return []


class Seaweed:
    def __init__(self, program, folder):
        identity = {"name": KEY, "credentials": [{"accessKey": KEY, "secretKey": KEY}], "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        services = [
            f"{name}.port{kind}" for name in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")
        ]
        ports = dict(zip(services, free_ports(len(services)), strict=True))
        options = ports | {
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "dir": folder,
        }
        options |= {"s3.config": folder / "s3.json", "s3.port.iceberg": 0, "master.volumeSizeLimitMB": 1024}
        options |= {"volume.max": 64, "volume.preStopSeconds": 0}
        self._command = [program, "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]
        self.port = ports["s3.port"]
        self._folder = folder

    def start(self):
        with open(self._folder / "log", "ab") as log:
            self.process = subprocess.Popen(self._command, cwd=self._folder, stdout=log, stderr=log)

    def answers(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def kill(self):
        self.process.kill()
        self.process.wait()


_CLUSTER = """
import sys
from ray.cluster_utils import Cluster

cluster = Cluster()
small = {"object_store_memory": 100 << 20, "num_cpus": 1}
checks = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
cluster.add_node(include_dashboard=False, no_monitor=True, _system_config=checks, **small)
second = cluster.add_node(memory=int(sys.argv[1]), **small)
print("ready", cluster.address, second.all_processes["raylet"][0].process.pid, flush=True)
sys.stdin.read()
cluster.shutdown()
"""
SECOND_NODE_BYTES = 300_000_000


@contextmanager
def two_nodes():
    """A Ray cluster's address, and the process that is its second node. Its workers can import this file."""
    command = [sys.executable, "-c", _CLUSTER, str(SECOND_NODE_BYTES)]
    with local_ray.environment() as variables:
        variables["PYTHONPATH"] = os.pathsep.join(sys.path)
        # A cluster that `ray.init` did not start reports that its reporting is off.
        variables["RAY_USAGE_STATS_REPORT_URL"] = variables["http_proxy"]
        with subprocess.Popen(command, env=variables, stdin=-1, stdout=-1, text=True) as owner:
            _, address, pid = next(line for line in owner.stdout if line.startswith("ready")).split()
            yield address, psutil.Process(int(pid))


def describe_worker(_item, _tick):
    """A task that returns the memory which Ray reserved for it, and its HTTP proxy."""
    import ray

    return ray.get_runtime_context().get_assigned_resources().get("memory"), os.environ.get("http_proxy")


def kill_node(raylet):
    """As a power cut would: with its workers, and without a word to the others."""
    for process in [raylet, *raylet.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
