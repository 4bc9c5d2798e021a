"""Repeats steps of the build with changes, for tests that need a library of their own."""

import re
import subprocess
import sys
from pathlib import Path

from simulated import BUILD


def commands_for(target, only_the_last=True):
    ninja = Path(sys.executable).with_name("ninja")
    tool = [ninja, "-t", "commands", *["-s"] * only_the_last, target]
    return subprocess.check_output(tool, cwd=BUILD, text=True)


def run_again(target, replacements):
    """Runs the build's own command for `target`, with some of its text replaced."""
    command = re.sub(r" -MD -MT \S+ -MF \S+| -Wl,--dependency-file=\S+", "", commands_for(target))
    for old, new in replacements.items():
        assert old in command
        command = command.replace(old, str(new))
    subprocess.run(command, shell=True, cwd=BUILD, check=True)


def changed_copy(source, folder, changes):
    text = source.read_text()
    for old, new in changes.items():
        assert text.count(old) == 1
        text = text.replace(old, new)
    (copy := folder / source.name).write_text(text)
    return copy
