"""Every module, name, op and flag of the release is still there, and takes the same calls."""

import json
import re
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
import torch

from genai_ops.compat.renames import RENAMED_ARGUMENTS, RENAMED_OPS
from released import api, release
from support import run_script

# Only a name in a private module may be listed, and its module must still import.
CHANGED_INTERNALS = (
    "genai_ops._backends:Route",
    "genai_ops._backends:Route.clamp_flag",
    "genai_ops._fakes:*",
    "genai_ops._libraries:?*Library",
    "genai_ops._libraries:*.can_wait",
    "genai_ops._libraries:*.clamp_flag",
    "genai_ops.nn._packing:Packing*",
    "genai_ops.nn._packing:*pack*",
    "genai_ops.nn._recipes:Fp8Weight",
    "genai_ops.nn._recipes:quantize_input",
    "genai_ops.nn._recipes:scale_shape",
)


@pytest.fixture(scope="module")
def apis(tmp_path_factory):
    """The release's, and this checkout's."""
    (file := tmp_path_factory.mktemp("api") / "api.json").write_text(release.run(api.__file__))
    old, new = json.loads(file.read_text()), json.loads(run_script(api.__file__, file))
    assert [Path(each["file"]).is_relative_to(release.SITE) for each in (old, new)] == [True, False]
    return old, new


def binds(old, new):
    """Whether each call of a function with the `old` parameters means the same to the `new`."""
    by_name = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    for place, (name, kind, default) in enumerate(old):
        if kind.startswith("VAR_"):
            if kind not in [each[1] for each in new]:
                return False
            continue
        new_place, new_kind, new_default = by_name.pop(name, (None, None, None))
        if (
            new_kind not in (kind, "POSITIONAL_OR_KEYWORD")
            or (kind != "KEYWORD_ONLY" and new_place != place)
            or default not in (None, new_default)
        ):
            return False
    return all(default or kind.startswith("VAR_") for _, kind, default in by_name.values())


def is_kept(path, old, new):
    if new is None or "parameters" not in old:
        return new is not None and old.items() <= new.items()
    name = path.partition(":")[2]
    renamed = RENAMED_ARGUMENTS.get(RENAMED_OPS.get(name, name), {})
    parameters = [[renamed.get(word, word), *rest] for word, *rest in old["parameters"]]
    return "parameters" in new and binds(parameters, new["parameters"])


def assert_none(broken):
    assert not broken, "\n".join(f"{name} was {old}, and is {new}" for name, old, new in broken)


def pairs(apis, part):
    old, new = (each[part] for each in apis)
    return [(name, value, new.get(name)) for name, value in old.items()]


@pytest.mark.slow
def test_every_name_binds(apis):
    found = pairs(apis, "names")
    assert {"genai_ops._backends", "genai_ops.nn.linear:Fp8Linear.forward"} < set(apis[0]["names"])
    assert all(re.match(r"[\w.]*\._\w[\w.]*:", pattern) for pattern in CHANGED_INTERNALS)
    assert_none(
        [
            (path, old, new)
            for path, old, new in found
            if old is not None
            and not is_kept(path, old, new)
            and not any(fnmatchcase(path, pattern) for pattern in CHANGED_INTERNALS)
        ]
    )


@pytest.mark.slow
def test_every_op_takes_the_same_calls(apis):
    def parse(schema):  # An upstream name may now point to an op's public name.
        return torch._C.parse_schema(schema.replace("::_", "::"))

    assert {"genai_ops::_packed_linear", "mslk::f8f8bf16_rowwise"} < set(apis[0]["ops"])
    assert_none(
        [
            (name, old, new)
            for name, old, new in pairs(apis, "ops")
            if new is None or not parse(new).is_backward_compatible_with(parse(old))
        ]
    )


@pytest.mark.slow
def test_every_command_line_parses(apis):
    def is_accepted(old, new):
        return (
            new is not None
            and (new["nargs"], new["default"]) == (old["nargs"], old["default"])
            and new["required"] <= old["required"]
            and (not new["choices"] or set() < set(old["choices"]) <= set(new["choices"]))
        )

    old, new = (each["flags"] for each in apis)
    assert "genai-ops compare --paired" in old
    assert_none([each for each in pairs(apis, "flags") if not is_accepted(*each[1:])])
    commands = {flag.rpartition(" ")[0] for flag in old}
    added = [flag for flag in new.keys() - old if flag.rpartition(" ")[0] in commands]
    assert [flag for flag in added if new[flag]["required"]] == []


@pytest.mark.parametrize(
    ("new", "is_compatible"),
    [
        (lambda a, b=1, *, c=2: 0, True),
        (lambda a=0, b=1, d=3, c=2, **more: 0, True),
        (lambda a, b=2, *, c=2: 0, False),
        (lambda a, b, *, c=2: 0, False),
        (lambda a, d=3, b=1, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, /, b=1, *, c=2: 0, False),
        (lambda x, b=1, *, c=2: 0, False),
        (lambda a, b=1: 0, False),
        (lambda a, b=1, *, c=2, d: 0, False),
    ],
)
def test_what_counts_as_binding(new, is_compatible):
    old = api.parameters_of(lambda a, b=1, *, c=2: 0)
    assert binds(old, api.parameters_of(new)) == is_compatible
