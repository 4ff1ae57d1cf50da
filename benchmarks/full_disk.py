"""Fill a real disk while `dsir select` writes its spool, and run it again. faults.py calls this.

    unshare --map-root-user --mount python full_disk.py POOL TARGET FOLDER BYTES

The disk is a tmpfs of so many BYTES, mounted on FOLDER. Only this process and its children see it.
"""

import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from faults import outputs


def fill(path):
    with open(path, "wb", buffering=0) as file, suppress(OSError):
        os.posix_fallocate(file.fileno(), 0, int(0.9 * shutil.disk_usage(path).free))
        file.seek(0, os.SEEK_END)
        while True:
            file.write(bytes(1 << 20))


def main():
    pool, target, folder, size = sys.argv[1:]
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder], check=True)
    out = Path(folder, "out")
    command = [sys.executable, "-m", "dsir_cli", "select", pool, "--target", target, "--fraction", "0.1"]
    command += ["--quiet", "--out", out]
    subprocess.run(command, check=True, capture_output=True)
    wanted = outputs(out)
    shutil.rmtree(out)

    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    while process.poll() is None and not any(out.glob(".work/spills/*/.*")):
        time.sleep(0.01)
    fill(Path(folder, "filler"))
    message = process.communicate()[1]
    if process.returncode != 1 or "Traceback" in message or "rows that may be selected" not in message:
        sys.exit(f"The full disk gave no clear error about the spool:\n{message}")
    print(f"On a full disk:\n{message}")

    Path(folder, "filler").unlink()
    subprocess.run(command, check=True, capture_output=True)
    if outputs(out) != wanted:
        sys.exit("The rerun differs from an unbroken run.")
    print("With room again, the same command gave the bytes of an unbroken run.")


if __name__ == "__main__":
    main()
