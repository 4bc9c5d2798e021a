"""Throwaway git repositories: copies of this checkout, and CK's upstream."""

import shutil

from support import ROOT
from tools.fetch import git


def commit(repository):
    repository.mkdir(exist_ok=True)
    git(repository, "init", "--quiet", "--initial-branch=develop")
    git(repository, "add", "--all")
    git(
        repository,
        "-c",
        "user.name=t",
        "-c",
        "user.email=t@example.org",
        "commit",
        "-qm",
        "A commit",
    )
    return git(repository, "rev-parse", "HEAD")


def copy_of_the_checkout(folder):
    """With the working tree's files and their times, so that a build of them is current."""
    names = git(ROOT, "ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0")
    for name in filter(lambda name: (ROOT / name).is_file(), names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(ROOT / name, folder / name)
    git(folder, "init", "--quiet")
    for line in git(ROOT, "ls-files", "--stage", "third_party").splitlines():
        mode, revision, _, path = line.split()
        if mode == "160000":
            (folder / path).mkdir()
            git(folder, "update-index", "--add", "--cacheinfo", f"{mode},{revision},{path}")
    commit(folder)
    return folder


def state_of(checkout):
    """Every file, ignored or not, and git's index."""
    paths = (path for path in checkout.rglob("*") if ".git" not in path.relative_to(checkout).parts)
    files = {path: path.is_file() and path.read_bytes() for path in paths}
    return files, git(checkout, "ls-files", "--stage")


def small_ck(folder, text):
    (folder / "include/ck").mkdir(parents=True, exist_ok=True)
    (folder / "include/ck/ck.hpp").write_text(text)
    return folder
