"""Ends some processes, and theirs, when standard input closes: `python watchdog.py PID...`.

A private Ray's agents would live on for a minute after their driver is killed, and its workers for seconds.
"""

import select
import sys
from contextlib import suppress

import psutil


def watch(numbers: list[int]) -> None:
    roots, family = list(map(psutil.Process, numbers)), set[psutil.Process]()
    while True:
        for root in roots:
            with suppress(psutil.Error):
                family.update([root, *root.children(recursive=True)])
        family = {process for process in family if process.is_running()}
        if select.select([sys.stdin], [], [], 1)[0]:
            break
    for process in family:
        with suppress(psutil.Error):
            process.kill()  # which checks that the number is still this process's


if __name__ == "__main__":
    watch(list(map(int, sys.argv[1:])))
