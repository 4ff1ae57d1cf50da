"""When standard input closes, ends the processes that have a variable: `python watchdog.py VARIABLE`.

A private Ray's agents would live on for a minute after their driver is killed, and its workers for seconds.
"""

import sys
from contextlib import suppress

import psutil


def end(variable: str) -> None:
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if variable in process.environ():
                process.kill()


if __name__ == "__main__":
    sys.stdin.read()
    end(sys.argv[1])
