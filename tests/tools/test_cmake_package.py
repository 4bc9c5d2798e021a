"""C and C++ programs in an empty folder build against the package, however it reaches them."""

import json
import os
import re
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest

import genai_ops
from genai_ops.cli import main
from simulated import HOPPER, SIMULATORS
from support import ROOT, run_program

PROJECT = """
cmake_minimum_required(VERSION 3.25)
project(user LANGUAGES C)
add_library(core INTERFACE)  # A name that must be free.
{way}
add_executable(bad_arguments bad_arguments.c)
target_compile_options(bad_arguments PRIVATE {flags})
target_link_options(bad_arguments PRIVATE -fsanitize=address)
target_link_libraries(bad_arguments PRIVATE genai_ops::genai_ops)
"""
FLAGS = "-std=c99 -Wall -Wextra -Wpedantic -Werror -fsanitize=address"
FIND = "find_package(genai_ops 0.1 CONFIG REQUIRED)"


run = partial(run_program, PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}")


def build(folder, *options):
    configure = "-GNinja", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON"
    run("cmake", "-S", folder, "-B", folder / "build", *configure, *options)
    run("cmake", "--build", folder / "build")
    return folder / "build"


def c_program(folder, way, *options):
    folder.mkdir()
    shutil.copy(ROOT / "tests/native/bad_arguments.c", folder)
    (folder / "CMakeLists.txt").write_text(PROJECT.format(way=way, flags=FLAGS))
    built = build(folder, *options)
    commands = json.loads((built / "compile_commands.json").read_text())
    (own,) = (each["command"] for each in commands if each["file"].endswith("bad_arguments.c"))
    words = own.partition(" -o ")[0].replace("-isystem ", "-I").split()[1:]
    (include,) = (word for word in words if word not in FLAGS.split())
    headers = Path(include.removeprefix("-I")).rglob("*.h")
    assert [each.name for each in headers] == ["genai_ops.h"]
    return built / "bad_arguments"


def cpp_example(folder, *options):
    return build(shutil.copytree(ROOT / "examples/gemm", folder), *options) / "gemm"


def check(c, cpp, backends):
    for backend in backends:
        assert run(c, backend).endswith(" refusals, 0 failures\n")
        assert [line.split()[0] for line in run(cpp, backend).splitlines()] == ["rowwise", "int4"]


def test_the_python_package_carries_it(tmp_path, capsys):
    assert main(["info", "--cmake-dir"]) == 0
    where = f"-Dgenai_ops_DIR={capsys.readouterr().out.strip()}"
    simulators = [*SIMULATORS, HOPPER]
    backends = [name for name in ["cpu", *simulators] if name in genai_ops.backends()]
    cpp = cpp_example(tmp_path / "cpp", where)
    check(c_program(tmp_path / "c", FIND, where), cpp, backends)
    assert " on generic: " in run(cpp, GENAI_OPS_ISA="generic")
    assert not [name for name in ("python", "torch") if f"lib{name}" in run("ldd", cpp)]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_add_subdirectory_and_then_install(tmp_path):
    way = f'add_subdirectory("{ROOT}" genai_ops)'
    c = c_program(tmp_path / "enclosing", way, "-DCMAKE_DISABLE_FIND_PACKAGE_Python=ON")
    assert run(c, "cpu").endswith(" 0 failures\n")
    run("cmake", "--install", c.parent, "--prefix", tmp_path / "first")
    shutil.rmtree(tmp_path / "enclosing")
    where = f"-DCMAKE_PREFIX_PATH={(tmp_path / 'first').rename(tmp_path / 'moved')}"
    check(c_program(tmp_path / "c", FIND, where), cpp_example(tmp_path / "cpp", where), ["cpu"])


@pytest.mark.slow
def test_an_enclosing_projects_own_cutlass_is_not_ours(tmp_path):
    shutil.copy(ROOT / "tests/native/bad_arguments.c", tmp_path)
    way = f'add_subdirectory("{ROOT}" genai_ops)'
    (tmp_path / "CMakeLists.txt").write_text(PROJECT.format(way=way, flags=FLAGS))
    options = "-DCUTLASS_PATH=/theirs", "-DGENAI_OPS_CUTLASS=OFF", "-DGENAI_OPS_CK=AUTO"
    run("cmake", "-S", tmp_path, "-B", tmp_path / "build", "-GNinja", *options)
    assert "libcutlass_ops" not in (tmp_path / "build/build.ninja").read_text()


def test_it_exports_only_what_the_header_declares():
    folder = Path(genai_ops._core.__file__).parent
    listing = run("nm", "--dynamic", "--defined-only", folder / "libgenai_ops.so")
    header = (ROOT / "include/genai_ops/genai_ops.h").read_text()
    declared = re.findall(r"^GENAI_OPS_API [^(]*?(\w+)\(", header, re.M)
    assert sorted(line.split()[-1] for line in listing.splitlines()) == sorted(declared)
