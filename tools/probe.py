"""Finds what a library's API has by compiling each small file in a folder, and writes a header.

Usage: probe FOLDER HEADER HASH_OF_THE_LIBRARY COMPILER...
"""

import hashlib
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools.generate import write


def probes_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.suffix in (".hip", ".cu"))


def answers(header: Path, folder: Path) -> dict[str, bool]:
    """By each probe's first line, which says what it looks for."""
    macros = dict(re.findall(r"GENAI_HAS_(\w+) (\d)", header.read_text()))
    return {
        path.read_text().splitlines()[0].removeprefix("// "): macros[path.stem.upper()] == "1"
        for path in probes_in(folder)
    }


def main() -> None:
    folder, header, command = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[4:]
    inputs = [sys.argv, [path.read_text() for path in sorted(folder.iterdir())]]
    key, stamp = hashlib.sha256(repr(inputs).encode()).hexdigest(), header.with_suffix(".key")
    if header.exists() and stamp.exists() and stamp.read_text() == key:
        return

    def define(probe: Path) -> str:
        done = subprocess.run([*command, probe], capture_output=True, text=True, errors="replace")
        # A compiler that was killed has not said no.
        if done.returncode and not re.search(r"[\d)]: (fatal |catastrophic )?error", done.stderr):
            sys.exit(f"{probe} got no answer from {command[0]}: {done.stderr}")
        return f"#define GENAI_HAS_{probe.stem.upper()} {int(done.returncode == 0)}\n"

    with ThreadPoolExecutor() as pool:
        text = "".join(pool.map(define, probes_in(folder)))
    write(header.parent, {header.name: text, stamp.name: key})


if __name__ == "__main__":
    main()
