"""The public signatures stay as signatures.txt has them, and renamed things keep working.

test_api.py holds the release's API. This also holds what has been added to `__all__` since.
After adding to the API, run this file as a script to bring signatures.txt up to date. It refuses to
drop or change anything: list a rename in genai_ops/compat/renames.py instead.
"""

import enum
import inspect
import sys
from pathlib import Path

import pytest
import torch

import genai_ops
from genai_ops._schemas import SCHEMAS
from genai_ops.compat import renames
from genai_ops.ops.registry import DECLARED

SNAPSHOT = Path(__file__).with_name("signatures.txt")


def described(function):
    parameters = inspect.signature(function).parameters.values()
    marks = {"VAR_POSITIONAL": "*", "VAR_KEYWORD": "**", "KEYWORD_ONLY": "keyword "}
    return [
        marks.get(p.kind.name, "")
        + p.name
        + (
            ""
            if p.default is p.empty
            else "=" + getattr(p.default, "name", repr(p.default)).replace(", ", ",")
        )
        for p in parameters
    ]


def public_api():
    found = {}
    for module in (genai_ops, genai_ops.nn, genai_ops.tbe, genai_ops.compat, genai_ops.weights):
        for name in getattr(module, "__all__", ()):
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if isinstance(value, enum.EnumMeta):
                found[path] = [f"{each.name}={each.value!r}" for each in value]
            elif callable(value):
                found[path] = described(value)
            if inspect.isclass(value):
                methods = {
                    n: f
                    for n, f in inspect.getmembers(value, inspect.isroutine)
                    if str(getattr(f, "__module__", "")).startswith("genai_ops")
                }
                found |= {f"{path}.{n}": described(f) for n, f in methods.items() if n[0] != "_"}
    for op in {*SCHEMAS, *DECLARED}:  # Exported programs hold the private ones too.
        schema = getattr(torch.ops.genai_ops, op).default._schema
        returns = " ".join(str(each.type) for each in schema.returns) or "nothing"
        found[f"torch.ops.genai_ops.{op}"] = [f"gives {returns}"] + [
            f"{a.type} {a.name}" + f"={a.default_value!r}" * a.has_default_value()
            for a in schema.arguments
        ]
    return found


def stored():
    lines = (line.removesuffix(")").split("(", 1) for line in SNAPSHOT.read_text().splitlines())
    return {name: parameters.split(", ") if parameters else [] for name, parameters in lines}


def breaks(before, now, ops=renames.RENAMED_OPS, arguments=renames.RENAMED_ARGUMENTS):
    """What a program that was written against `before` would trip over."""
    for path, old in before.items():
        home, _, name = path.rpartition(".")
        name = ops.get(name, name)
        wanted = []
        for parameter in old:
            head, equals, default = parameter.partition("=")
            kind, space, word = head.rpartition(" ")
            wanted.append(kind + space + arguments.get(name, {}).get(word, word) + equals + default)
        new = now.get(f"{home}.{name}")
        if new and old and new[-1] == old[-1] and old[-1].startswith("**"):  # It stays last.
            old, wanted, new = old[:-1], wanted[:-1], new[:-1]
        if (
            new is None
            or new[: len(old)] != wanted
            or any("=" not in p and "*" not in p for p in new[len(old) :])
        ):
            yield path


def test_nothing_that_was_public_is_broken():
    assert list(breaks(stored(), public_api())) == []


def test_the_snapshot_has_all_that_is_public():
    assert public_api() == stored(), f"run `python {__file__}`"


@pytest.mark.parametrize(
    ("now", "is_broken"),
    [
        ({"m.f": ["a", "b=1", "c=2"]}, False),
        ({"m.f": ["a", "b=2"]}, True),
        ({"m.f": ["b=1", "a"]}, True),
        ({"m.f": ["a", "b=1", "keyword c"]}, True),
        ({"m.f": ["a", "c=1"]}, True),
        ({"m.g": ["a", "c=1"]}, True),
    ],
)
def test_what_counts_as_a_break(now, is_broken):
    before = {"m.f": ["a", "b=1"]}
    assert list(breaks(before, now)) == ["m.f"] * is_broken
    assert list(breaks(before, {"m.g": ["a", "c=1"]}, {"f": "g"}, {"g": {"b": "c"}})) == []


@pytest.mark.parametrize("through_torch", [False, True])
def test_a_renamed_op_and_argument_warn_once(through_torch):
    op, argument = f"old_silu_{through_torch}", f"gate_{through_torch}"
    package = {"silu_mul": genai_ops.silu_mul}
    renames.keep_old_names(package, {op: "silu_mul"}, {"silu_mul": {argument: "x0"}})
    old, new = (
        getattr(torch.ops.genai_ops, name) if through_torch else package[name]
        for name in (op, "silu_mul")
    )
    x, y = torch.randn(2, 3, 8)
    with pytest.warns(DeprecationWarning, match="is now") as caught:
        results = [
            call()
            for call in 2
            * [lambda: old(x, y), lambda: new(**{argument: x}, x1=y), lambda: new(x, y)]
        ]
    assert [str(each.message) for each in caught] == [
        f"genai_ops: {op} is now silu_mul",
        f"genai_ops: silu_mul's {argument} is now x0",
    ]
    assert through_torch or {each.filename for each in caught} == {__file__}
    assert all(torch.equal(each, genai_ops.silu_mul(x, y)) for each in results)
    with pytest.raises(TypeError, match="give only one"):
        package["silu_mul"](**{argument: x}, x0=x, x1=y)


if __name__ == "__main__":
    if broken := list(breaks(stored(), public_api())):
        sys.exit(f"This would break callers of {', '.join(broken)}")
    SNAPSHOT.write_text(
        "".join(f"{name}({', '.join(each)})\n" for name, each in sorted(public_api().items()))
    )
