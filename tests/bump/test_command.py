"""What a bump refuses, fetches and writes. Its checks have stand-ins; see test_checks.py."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest
from filelock import FileLock

from bump.checkouts import commit, copy_of_the_checkout, small_ck, state_of
from genai_ops.cli import main
from genai_ops.tuning import cache
from tools import sources, toolchains
from tools.bump import command, pin
from tools.bump.checks import Checks
from tools.fetch import git
from tools.tables import ck_tiles

CK, PINS = "composable_kernel", "third_party/pins.toml"
STEPS = (
    "probe",
    "compile_the_candidate",
    "compile_the_pin",
    "check_numerics",
    "check_machine_code",
    "benchmark",
)


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """Its pin is a tree of one line."""
    root = copy_of_the_checkout(tmp_path / "checkout")
    digest = sources.hash_headers(small_ck(tmp_path / "pinned", "// Old.\n"))
    small_ck(sources.snapshot(CK, digest, root), "// Old.\n")
    (root / PINS).write_text(
        (root / PINS).read_text().replace(sources.pins()[CK]["headers_sha256"], digest)
    )
    commit(root)
    monkeypatch.chdir(root / "ck_ops")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("GENAI_OPS_TUNING_CACHE", str(tmp_path / "tuning.json"))
    monkeypatch.delenv("GENAI_OPS_CK_DIR", raising=False)
    for step in STEPS:
        monkeypatch.setattr(Checks, step, lambda *_: None)
    return root


@pytest.fixture
def upstream(tmp_path):
    """A monorepo, whose head is one commit past the one that it returns."""
    repository = tmp_path / "rocm libraries"
    tree = small_ck(repository / "projects/composablekernel", "// New.\n")
    revision = commit(repository)
    git(repository, "tag", "v2")
    small_ck(tree, "// Newer.\n")
    commit(repository)
    return repository, revision


def bump(*arguments):
    return main(["bump", "ck", *map(str, arguments)])


@pytest.mark.parametrize("spelling", ["hash", "short hash", "tag"])
def test_success_moves_the_pin_and_the_next_build_follows(
    checkout, upstream, monkeypatch, tmp_path, spelling
):
    repository, revision = upstream
    old, comments = sources.pins(checkout), (checkout / PINS).read_text().count("\n#")
    for scope in (f"ck {old[CK]['headers_sha256']}", "cutlass 123"):
        cache.record(cache.Scope("a GPU", scope), "a problem", "a tile", ["a tile"])
    excluded = {"gfx950/*": 'it says "no"', "gfx942/preshuffled_*": "not yet"}
    monkeypatch.setattr(Checks, "benchmark", lambda self: self.report.excluded.update(excluded))
    small_ck(checkout / "third_party" / CK, "// Old.\n")  # A submodule that is checked out.
    monkeypatch.setattr(pin, "require_committed", lambda *_: None)

    name = {"hash": revision, "short hash": revision[:9], "tag": "v2"}[spelling]
    assert bump(name, "--url", repository, "--out", tmp_path / "out") == 0
    new = sources.pins(checkout)
    assert new == old | {CK: new[CK]}
    assert (checkout / PINS).read_text().count("\n#") == comments
    assert {key: value for key, value in new[CK].items() if key != "headers_sha256"} == {
        "url": str(repository),
        "revision": revision,
        "subdirectory": "projects/composablekernel",
        "excluded": excluded,
    }
    assert f"160000 {revision} 0" in git(checkout, "ls-files", "--stage", f"third_party/{CK}")
    assert git(checkout, "config", "-f", ".gitmodules", f"submodule.third_party/{CK}.url") == str(
        repository
    )
    assert list(json.loads(cache.path().read_text())["devices"]["a GPU"]) == ["cutlass 123"]
    assert json.loads((tmp_path / "out/report.json").read_text())["passed"] is True
    assert "| `ck/ck.hpp` | changed | +1 -1 |" in (tmp_path / "out/report.md").read_text()

    source = sources.find(CK, root=checkout)
    assert (source.is_pinned, Path(source.path, "include/ck/ck.hpp").read_text()) == (
        True,
        "// New.\n",
    )
    assert ck_tiles("gfx950", checkout) == []
    assert {row.family for row in ck_tiles("gfx942", checkout)} >= {"rowwise", "int8"}
    assert "preshuffled" not in {row.family for row in ck_tiles("gfx942", checkout)}

    # Another clone gets the same headers from `make toolchains`.
    Path(source.path).rename(tmp_path / "gone")
    toolchains.provide_headers(CK, checkout)
    assert sources.find(CK, root=checkout) == source


def test_a_folder_has_a_revision_only_if_it_is_a_clean_clone(checkout, upstream, tmp_path):
    git(tmp_path, "clone", "--quiet", upstream[0], "clone")
    tree = tmp_path / "clone/projects/composablekernel"
    assert bump("--source", tree) == 0
    entry = sources.pins(checkout)[CK]
    assert (entry["url"], entry["revision"]) == (str(upstream[0]), git(tree, "rev-parse", "HEAD"))
    commit(checkout)

    assert bump("--source", small_ck(tree, "// Mine.\n")) == 0
    assert sources.pins(checkout)[CK] == entry | {
        "patched": True,
        "headers_sha256": sources.hash_headers(tree),
    }
    assert sources.find(CK, root=checkout).is_pinned


def fail(self, *_):
    self.report.problems.append("A problem.")


def interrupt(*_):
    os.kill(os.getpid(), signal.SIGTERM)


def edit_a_source(self):
    self.old.files["ck_ops/ck_compat.h"] += b"// As it was when the bump began.\n"


@pytest.mark.parametrize(
    ("options", "step", "stand_in", "status"),
    [
        (["--dry-run"], "probe", lambda _: None, 0),
        (["--only", "gfx942/int8*"], "probe", lambda _: None, 0),
        *[([], step, fail, 1) for step in STEPS],
        *[([], step, interrupt, 130) for step in ("probe", "benchmark")],
        ([], "benchmark", edit_a_source, 2),
    ],
)
def test_anything_but_success_changes_nothing(
    checkout, upstream, monkeypatch, options, step, stand_in, status
):
    before = state_of(checkout)
    monkeypatch.setattr(Checks, step, stand_in)
    assert bump("develop", "--url", upstream[0], *options) == status
    assert state_of(checkout) == before


def test_a_failure_while_writing_is_undone(checkout, upstream, capsys):
    (checkout / ".git/index.lock").touch()
    before = state_of(checkout)
    assert bump("develop", "--url", upstream[0]) == 2
    assert "index.lock" in capsys.readouterr().err
    assert state_of(checkout) == before


def test_a_signal_while_writing_does_not_leave_half_a_pin(checkout, upstream, monkeypatch):
    write = pin.write_atomically
    monkeypatch.setattr(
        pin, "write_atomically", lambda *arguments: (write(*arguments), interrupt())
    )
    assert bump("v2", "--url", upstream[0]) == 0
    assert upstream[1] in git(checkout, "ls-files", "--stage", "third_party")


@pytest.mark.parametrize("file", [PINS, ".gitmodules"])
def test_uncommitted_changes_are_refused(checkout, upstream, capsys, file):
    (checkout / file).write_text((checkout / file).read_text() + "# Mine.\n")
    assert bump("develop", "--url", upstream[0]) == 2
    assert f"uncommitted changes to {file}" in capsys.readouterr().err
    assert bump("develop", "--url", upstream[0], "--dry-run") == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nonsense --url UP", "cannot fetch the revision 'nonsense' from"),
        ("0123456789 --url UP", "cannot fetch the revision '0123456789'"),
        ("a:b --url UP", "'a:b' is not the name of a commit"),
        ("develop --url /no/such/repository", "cannot fetch the revision 'develop'"),
        ("HEAD --url ..", "is not a composable_kernel tree: it has no include/ck/ck.hpp"),
        ("--source .", "is not a CK tree: it has no include/ck/ck.hpp"),
        ("v2 --url UP --exclude gfx999/*=why", "'gfx999/*' matches no instance"),
        ("v2 --url UP --work ..", "holds other files"),
    ],
)
def test_bad_input_is_refused_before_any_build(
    checkout, upstream, monkeypatch, capsys, arguments, message
):
    before = state_of(checkout)
    monkeypatch.setattr(Checks, "probe", lambda _: pytest.fail("it went on"))
    assert bump(*(upstream[0] if word == "UP" else word for word in arguments.split())) == 2
    assert message in capsys.readouterr().err
    assert state_of(checkout) == before


def test_a_link_out_of_the_tree_is_refused(checkout, tmp_path, capsys):
    tree = small_ck(tmp_path / "mine", "")
    (tree / "include/link.hpp").symlink_to(checkout / PINS)
    assert bump("--source", tree) == 2
    assert (
        "link.hpp is neither a file nor a link to one of the tree's own" in capsys.readouterr().err
    )


def test_two_bumps_do_not_share_a_folder(checkout, upstream, tmp_path, capsys):
    assert bump("v2", "--url", upstream[0], "--work", tmp_path / "work", "--dry-run") == 0
    with FileLock(tmp_path / "work" / command.LOCK):
        assert bump("v2", "--url", upstream[0], "--work", tmp_path / "work") == 2
    assert "another bump is using" in capsys.readouterr().err


def test_no_file_of_the_users_is_deleted(checkout, upstream, tmp_path, capsys):
    mine = small_ck(tmp_path / "mine/trees/ck", "")
    assert bump("v2", "--url", upstream[0], "--work", tmp_path / "mine") == 2
    assert bump("--source", mine, "--work", tmp_path / "work", "--dry-run") == 0
    inside = small_ck(tmp_path / "work/trees/ck", "")
    assert bump("--source", inside, "--work", tmp_path / "work") == 2
    assert "where a bump deletes files" in capsys.readouterr().err
    assert all((each / "include/ck/ck.hpp").exists() for each in (mine, inside))


def test_only_what_others_can_fetch_is_pinned(checkout, tmp_path):
    small_ck(tmp_path / "app/vendored/ck", "// Theirs.\n")
    commit(tmp_path / "app")
    git(tmp_path, "clone", "--quiet", "app", "clone")
    tree = tmp_path / "clone/vendored/ck"
    assert bump("--source", tree) == 0
    Path(sources.find(CK, root=checkout).path).rename(tmp_path / "moved")
    toolchains.provide_headers(CK, checkout)
    commit(checkout)

    git(tree, "remote", "set-url", "origin", "https://me:secret@example.invalid/app.git")
    assert bump("--source", tree) == 0
    assert sources.pins(checkout)[CK]["url"] == "https://example.invalid/app.git"
    commit(checkout)

    commit(small_ck(tree, "// Not pushed.\n").parents[1])
    assert bump("--source", tree) == 0
    assert sources.pins(checkout)[CK]["patched"]


def test_outside_a_checkout(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert bump("develop") == 2
    assert "in a checkout of genai-ops" in capsys.readouterr().err


def test_fetched_headers_must_match_the_pin(checkout, upstream):
    (checkout / PINS).write_text(
        f'[{CK}]\nurl = "{upstream[0]}"\nrevision = "v2"\nheaders_sha256 = "0"\n'
    )
    with pytest.raises(SystemExit, match="has other headers than pins"):
        toolchains.provide_headers(CK, checkout)
