"""A Ray of one run's own, which listens on loopback, contacts no other host, and ends with the run.

Ray takes these settings from the environment, some of them when it is imported. So it is started by a child
process with an environment of its own, which runs this module: `python -m dsir.runtime.local_ray CPUS`.
"""

import json
import logging
import os
import secrets
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from tempfile import TemporaryFile

_MULTI_NODE = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"  # with 0, Ray keeps to loopback on every system
_USER_PROXIES = "DSIR_USER_PROXIES"
_RUN_ID = "DSIR_RAY_RUN"
_READY = "dsir: Ray listens at "


@contextmanager
def started(cpus: int) -> Iterator[str]:
    """Start a Ray with `cpus` CPUs, and yield the address for `ray.init`.

    Raises RuntimeError if it fails. If Ray is not imported yet, leave that to this function.
    """
    command = [sys.executable, "-P", "-m", __name__, str(cpus)]
    with (
        environment() as variables,
        TemporaryFile("w+", errors="replace") as errors,
        # In a session of its own, the child outlives a Ctrl-C or a kill of the run's group, and cleans up.
        subprocess.Popen(
            command,
            env=variables | {"PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            start_new_session=True,
        ) as child,
    ):
        _import_ray_for_loopback()
        for line in child.stdout or ():
            if line.startswith(_READY):
                # `ray.init` may replace 127.0.0.1 with the machine's network address, but not this spelling.
                yield line.removeprefix(_READY).strip().replace("127.0.0.1", "[::ffff:127.0.0.1]")
                return
        errors.seek(0)
        last_line = errors.read().strip().rpartition("\n")[2]
        raise RuntimeError(last_line or "its process ended")


@contextmanager
def environment() -> Iterator[dict[str, str]]:
    """Yield this process's environment, changed so that Ray nodes which start with it stay on this machine.

    Ray always starts its API server, which asks the clouds' metadata addresses where it runs even when usage
    reporting is off. Ray has no switch for that, but asks through `requests`, which obeys the proxy
    variables. These name a port on loopback that is reserved for the context, and refuses every connection.
    """
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{closed_port.getsockname()[1]}"
        # The lower-case names take precedence over the upper-case ones.
        proxies = {"http_proxy": proxy, "https_proxy": proxy, "no_proxy": "localhost,127.0.0.1,::1"}
        yield {
            **os.environ,
            **proxies,
            _USER_PROXIES: json.dumps({name: os.environ.get(name) for name in proxies}),
            _MULTI_NODE: "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_grpc_enable_http_proxy": "0",
            _RUN_ID: secrets.token_hex(16),
            "SPT_NOENV": "1",  # or a process that sets its title hides its variables
        }


def restore_proxies() -> None:
    """In a worker of a private Ray, put back the user's proxy variables, so that tasks can reach stores."""
    for name, value in json.loads(os.environ.pop(_USER_PROXIES, "{}")).items():
        _set_variable(name, value)


def _import_ray_for_loopback() -> None:
    """Import Ray as a private Ray's driver, which then does not look up its route to a public address."""
    before = os.environ.get(_MULTI_NODE)
    _set_variable(_MULTI_NODE, "0")
    try:
        import_module("ray")
    finally:
        _set_variable(_MULTI_NODE, before)


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _serve(cpus: int) -> None:
    """Run Ray until standard input closes, as it does when the parent leaves `started` or is killed."""
    import ray

    try:
        context = ray.init(
            "local", num_cpus=cpus, include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR
        )
        print(_READY + context.address_info["gcs_address"], flush=True)
        sys.stdin.read()
    except Exception as error:  # Ray raises plain Exception, among others
        print(" ".join(str(error).split()), file=sys.stderr, flush=True)
    finally:
        # `ray.shutdown` would let a killed run's tasks write to its folder for some seconds more.
        _kill_ray_processes()
        os._exit(0)


def _kill_ray_processes() -> None:
    """Kill the processes that inherited this run's id. Left to Ray, its agents would live on for a minute."""
    import psutil

    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.pid != os.getpid() and process.environ().get(_RUN_ID) == os.environ[_RUN_ID]:
                process.kill()


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
