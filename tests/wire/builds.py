"""Builds the Go and Java examples, each with its relay, and keeps the result under build/wire.

`python -m tests.wire.builds` does it ahead of the tests.
"""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from harness.servers import ROOT
from harness.tools import tool

RELAYS = Path(__file__).with_name("relays")


class Commands(NamedTuple):
    example: list
    relay: list


def go():
    program = tool("go")
    sources = ["go.mod", "go.sum", "buf.gen.yaml", "main.go"]
    steps = [program, "generate"], [program, "build", "-o", "bin/", ".", "./relay"]
    folder = _built("go", sources, {"relay/relay.go": RELAYS / "relay.go"}, steps)
    return Commands([folder / "bin/embank"], [folder / "bin/relay"])


def java():
    sources = ["pom.xml", "src/main/java/Caller.java"]
    relay = {"src/main/java/Relay.java": RELAYS / "Relay.java"}
    target = _built("java", sources, relay, [[tool("mvn"), "-B", "-q", "compile"]]) / "target"
    quick_start = "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"
    start = [tool("java"), *quick_start, "-cp", f"{target}/classes:{target}/dependency/*"]
    return Commands([*start, "Caller"], [*start, "Relay"])


def _built(language, sources, additions, steps):
    """A copy of the example in which `steps` have run, made again when a source changes."""
    example, root = Path("examples", language), ROOT / "build/wire" / language
    files = {example / name: ROOT / example / name for name in sources}
    files |= {example / name: path for name, path in additions.items()}
    files |= {path.relative_to(ROOT): path for path in sorted(ROOT.glob("proto/**/*.proto"))}
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in files.values())).hexdigest()
    root.parent.mkdir(parents=True, exist_ok=True)
    with root.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (root / digest).exists():
            shutil.rmtree(root, ignore_errors=True)
            for name, path in files.items():
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, root / name)
            with_buf = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
            for step in steps:
                subprocess.run(step, cwd=root / example, env=os.environ | with_buf, check=True)
            (root / digest).touch()
    return root / example


if __name__ == "__main__":
    go()
    java()
