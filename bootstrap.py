#!/usr/bin/env python3
"""Call nox from this checkout's own .venv, which is set up first if need be.

python3 bootstrap.py -s l2
"""

import fcntl
import hashlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
PINS = ROOT / "constraints" / "dev.txt"


def set_up():
    inputs = [str(ROOT).encode(), PINS.read_bytes(), (ROOT / "pyproject.toml").read_bytes()]
    digest = hashlib.sha256(b"\0".join(inputs)).hexdigest()
    stamp = VENV / "bootstrapped"
    if PYTHON.exists() and stamp.exists() and stamp.read_text() == digest:
        return
    print(f"Installing nox-tiers into {VENV}", file=sys.stderr)
    for command in (
        [sys.executable, "-m", "venv", "--clear", VENV],
        [PYTHON, "-m", "pip", "install", "--quiet", "-c", PINS, "-e", ".[dev]"],
    ):
        # Standard output is the session's own: it may be a pipeline.
        if status := subprocess.call(command, cwd=ROOT, stdout=sys.stderr):
            sys.exit(status)
    stamp.write_text(digest)


if __name__ == "__main__":
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit("nox-tiers needs Python 3.10 or later")
    with Path(__file__).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        set_up()
    os.chdir(ROOT)
    os.execv(PYTHON, [str(PYTHON), "-m", "nox", *sys.argv[1:]])
