"""What changed in the headers that we include, and which change explains a compiler's error."""

import difflib
import os
import re
from dataclasses import dataclass
from pathlib import Path

_INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]', re.M)
_WORD = re.compile(r"[A-Za-z_]\w{2,}")
_LONGEST_MESSAGE = 300
Headers = dict[str, str]
"""Each one's text, by its path within `include`."""


@dataclass(frozen=True)
class Change:
    header: str
    kind: str
    lines_added: int
    lines_removed: int


def reached(ours: Path, tree: Path) -> Headers:
    """From the sources in `ours`, directly or not, and whatever any #if says."""
    found: Headers = {}
    own = (path for path in ours.rglob("*") if path.suffix in (".h", ".hip", ".cu"))
    waiting = [("", path.read_text()) for path in own]
    while waiting:
        folder, text = waiting.pop()
        for name in _INCLUDE.findall(text):
            for header in map(os.path.normpath, (os.path.join(folder, name), name)):
                path = tree / "include" / header
                if header not in found and not header.startswith(("/", "..")) and path.is_file():
                    found[header] = path.read_text(errors="replace")
                    waiting.append((os.path.dirname(header), found[header]))
    return found


def _changed(old: Headers, new: Headers) -> list[str]:
    return sorted(name for name in old.keys() | new.keys() if old.get(name) != new.get(name))


def changes(old: Headers, new: Headers) -> list[Change]:
    found = []
    for name in _changed(old, new):
        before, after = (side.get(name, "").splitlines() for side in (old, new))
        signs = [line[0] for line in list(difflib.unified_diff(before, after, n=0))[2:]]
        kind = "added" if name not in old else "changed" if name in new else "removed"
        found.append(Change(name, kind, signs.count("+"), signs.count("-")))
    return found


def first_error(output: str, *folders: Path) -> str:
    """The first of a compiler's or a linker's errors, as one short line."""
    lines = output.strip().splitlines() or ["it failed without a word"]
    is_error = re.compile(r"^(\S+: )?(fatal |catastrophic )?error[: ]|undefined reference").search
    line = next(filter(is_error, lines), lines[-1])
    for folder in folders:
        line = line.replace(f"{folder}/", "")
    line = re.sub(r" \(aka '[^']*'\)", "", line)
    line = re.sub(r"'([\w:]+)<[^']{60,}>'", r"'\1<...>'", line)
    return line if len(line) <= _LONGEST_MESSAGE else line[:_LONGEST_MESSAGE] + "..."


def _closest(word: str, choices: set[str]) -> str | None:
    return next(iter(difflib.get_close_matches(word, sorted(choices), 1, 0.4)), None)


def probable_cause(error: str, old: Headers, new: Headers, tree: Path) -> str:
    """Names a header or a symbol in the error that the new tree has lost, and its likely heir."""
    message = error.partition("error")[2]
    for header in old.keys() - new.keys():
        if header in message:
            include = tree / "include"
            paths = (path.relative_to(include) for path in include.rglob("*") if path.is_file())
            heir = _closest(header, {path.as_posix() for path in paths} - old.keys())
            return f"{header} is gone" + (f"; the closest name is {heir}" if heir else "")
    names = [name for name in _changed(old, new) if name in old and name in new]
    before = {name: set(_WORD.findall(old[name])) for name in names}
    after = {name: set(_WORD.findall(new[name])) for name in names}
    for symbol in _WORD.findall(" ".join(re.findall(r"""['"]([^'"]+)['"]""", message))):
        if homes := [name for name in names if symbol in before[name] - after[name]]:
            added = {word for name in homes for word in after[name] - before[name]}
            if heir := _closest(symbol, added):
                return f"{symbol} was probably renamed to {heir}"
            return f"{symbol} is gone from {homes[0]}"
    return ""
