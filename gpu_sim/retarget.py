"""Rewrites a unit's optimised AMDGPU IR as IR for the host.

The kernels' own instructions stay as they are. Address spaces go, each intrinsic becomes a call to
its model, and each kernel gains an entry in the simulator's list. Anything unknown is an error.
"""

import argparse
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from gpu_sim.intrinsics import NoModelError, model_of

DECLARATION = re.compile(r"^declare (.*) @llvm\.amdgcn\.([\w.]+)\((.*)\)[^()\n]*$", re.M)
KERNEL = re.compile(r'^define .*amdgpu_kernel void @("?)([^("]+)\1\((.*)\) [^()]*#(\d+).*\{$', re.M)
LDS = re.compile(r"^(@\S+) = .*addrspace\(3\) global (.*) (?:undef|poison).*$", re.M)
TYPE = re.compile(r"<\d+ x \w+>|%[\w.]+|\b(?:i\d+|void|half|bfloat|float|double|ptr)\b")
ASSEMBLY = re.compile(r'call void asm sideeffect "([^"]*)", "[^"]*"\(\)')
HARMLESS_ASSEMBLY = {"s_waitcnt", "s_nop", "s_icache_inv"}
# The descriptor itself stands for a pointer to a buffer.
BUFFER_POINTER = re.compile(
    r"(?:(?:noundef|nonnull) )*ptr addrspace\(8\)"
    r"(?: (?:noundef|nonnull|nocapture|readonly|writeonly|captures\(none\)))*"
)


def _split(text: str) -> list[str]:
    """At the commas that no bracket holds."""
    items, depth = [""], 0
    for character in text:
        depth += (character in "([{<") - (character in ")]}>")
        if character == "," and depth == 0:
            items.append("")
        else:
            items[-1] += character
    return [item.strip() for item in items if item.strip()]


def _type_of(parameter: str) -> str:
    found = TYPE.search(re.sub(r"range\([^)]*\)", "", parameter))
    assert found, parameter
    return found[0]


def _require_zero_modes(module: str, name: str, first: int) -> None:
    for call in re.findall(rf"call .*@llvm\.amdgcn\.{re.escape(name)}\((.*)\)", module):
        if any(operand != "i32 0" for operand in _split(call)[first:]):
            raise NoModelError(f"llvm.amdgcn.{name} has a model only where its modes are 0")


def _stand_in(declaration: re.Match[str], called: dict[str, str]) -> str:
    """Defines an intrinsic as a call to its model, whose declaration goes into `called`."""
    result, name = _type_of(declaration[1]), declaration[2]
    types = [_type_of(parameter) for parameter in _split(declaration[3])]
    parameters = ", ".join(f"{type_} %in{i}" for i, type_ in enumerate(types))
    lines = [f"define internal {result} @amdgcn.{name}({parameters}) noinline {{"]
    if model := model_of(name, result, types):
        if model.rest_is_zero:
            _require_zero_modes(declaration.string, name, model.operands)
        arguments = []
        if result != "void":
            lines.append(f"%result = alloca {result}, align 16")
            arguments.append("ptr %result")
        for i, type_ in enumerate(types[: model.operands]):
            lines.append(f"%at{i} = alloca {type_}, align 16")
            lines.append(f"store {type_} %in{i}, ptr %at{i}, align 16")
            arguments.append(f"ptr %at{i}")
        arguments += [f"i32 {constant}" for constant in model.constants]
        if model.meets:
            lines.append("%site = call ptr @llvm.returnaddress(i32 0)")
            arguments.append("ptr %site")
        called[model.function] = ", ".join(argument.split()[0] for argument in arguments)
        lines.append(f"call void @sim_{model.function}({', '.join(arguments)})")
    if result != "void":
        lines.append(f"%out = load {result}, ptr %result, align 16")
    return "\n".join([*lines, "ret void" if result == "void" else f"ret {result} %out", "}"])


def _assembly(statement: re.Match[str], called: dict[str, str]) -> str:
    text = statement[1].replace("\\09", " ")
    used = {line.split()[0] for line in text.split("\\0A") if line.strip()}
    if unknown := used - HARMLESS_ASSEMBLY - {"s_barrier"}:
        raise NoModelError(f"the inline instruction {min(unknown)} has no model")
    if "s_barrier" not in used:
        return ""
    called["barrier"] = ""
    return "call void @sim_barrier()"


def _text(symbol: str, text: str) -> str:
    return f'{symbol} = private constant [{len(text) + 1} x i8] c"{text}\\00"'


def _entry(number: int, name: str, parameters: list[str], most_threads: str) -> Iterator[str]:
    """A machine.h Kernel, whose entry takes its arguments as hipLaunchKernel does."""
    yield f"define internal void @entry{number}(ptr %arguments) {{"
    passed = []
    for i, parameter in enumerate(parameters):
        yield f"%slot{i} = getelementptr ptr, ptr %arguments, i32 {i}"
        yield f"%at{i} = load ptr, ptr %slot{i}"
        if "byref" in parameter:
            passed.append(f"ptr %at{i}")
        else:
            yield f"%in{i} = load {_type_of(parameter)}, ptr %at{i}, align 1"
            passed.append(f"{_type_of(parameter)} %in{i}")
    yield f"call void @kernel{number}({', '.join(passed)})\nret void\n}}"
    yield _text(f"@name{number}", name)
    yield (
        f"@listed{number} = private constant {{ptr, ptr, ptr, ptr, i32}} "
        f"{{ptr @unit, ptr @name{number}, ptr @entry{number}, ptr @lds, i32 {most_threads}}}"
    )


def _registration(unit: str, lds: list[tuple[str, str]], kernels: int) -> Iterator[str]:
    yield _text("@unit", unit)
    sizes = [
        f"{{ptr, i64}} {{ptr {symbol}, i64 ptrtoint "
        f"(ptr getelementptr ({type_}, ptr null, i32 1) to i64)}}, "
        for symbol, type_ in lds
    ]
    yield (
        f"@lds = private constant [{len(lds) + 1} x {{ptr, i64}}] "
        f"[{''.join(sizes)}{{ptr, i64}} zeroinitializer]"
    )
    yield "define internal void @add_kernels() {"
    yield from (f"call void @sim_add_kernel(ptr @listed{number})" for number in range(kernels))
    yield "ret void\n}"
    yield (
        "@llvm.global_ctors = appending global [1 x {i32, ptr, ptr}] "
        "[{i32, ptr, ptr} {i32 65535, ptr @add_kernels, ptr null}]"
    )


def _with_lds_pointers(module: str) -> str:
    """CK's loads to LDS cut a pointer down to 32 bits. All of a unit's LDS lies close together, so
    any one of its arrays supplies the rest."""
    lds = LDS.search(module)
    if not lds or "buffer.load.lds" not in module:
        return module
    cast = r"= inttoptr i32 (%\w+) to ptr addrspace\(3\)"
    return re.sub(cast, r"= call ptr @lds_pointer(i32 \1)", module) + (
        "\ndefine internal ptr @lds_pointer(i32 %low) {\n"
        f"%near = ptrtoint ptr {lds[1]} to i32\n%bytes = sub i32 %low, %near\n"
        f"%whole = getelementptr i8, ptr {lds[1]}, i32 %bytes\nret ptr %whole\n}}\n"
    )


def retarget(module: str, unit: str) -> str:
    module = _with_lds_pointers(module)
    if re.search(r"ptrtoint ptr addrspace\([35]\)|inttoptr .* to ptr addrspace\([35]\)", module):
        raise NoModelError("a 32-bit pointer is used as an integer")
    # C++ names in quotes hold every bracket that the patterns below go by.
    short: dict[str, str] = {}
    module = re.sub(
        r'%"[^"]*"', lambda name: short.setdefault(name[0], f"%type.{len(short)}"), module
    )
    limits = dict(re.findall(r'attributes #(\d+) = .*flat-work-group-size"="\d+,(\d+)"', module))
    lds = LDS.findall(module)
    module = LDS.sub(r"\1 = internal global \2 zeroinitializer, align 64", module)
    module = BUFFER_POINTER.sub("<4 x i32>", module)
    module = re.sub(r",? addrspace\(\d+\)", "", module).replace("addrspacecast", "bitcast")

    added: list[str] = []
    called = {"add_kernel": "ptr"}

    def kernel(head: re.Match[str]) -> str:
        number, parameters = len(added), _split(head[3])
        added.append("\n".join(_entry(number, head[2], parameters, limits.get(head[4], "1024"))))
        plain = ", ".join(f"{_type_of(each)} {each.split()[-1]}" for each in parameters)
        return f"define internal void @kernel{number}({plain}) {{"

    module = KERNEL.sub(kernel, module)
    for pattern, replacement in (
        (r"(?m)^(target |attributes |!|\$|@llvm\.compiler\.used|@__hip_cuid).*", ""),
        (r"(?m)^.*@llvm\.experimental\.noalias\.scope\.decl.*", ""),
        (r', ![\w.-]+ !\d+| #\d+|,? comdat(\([^)]*\))?| syncscope\("[^"]*"\)', ""),
        (
            r"(?m)^define (?!internal)(?:(?:linkonce_odr|weak|hidden|protected) )*",
            "define internal ",
        ),
        (r"(?m)^\s*fence .*", ""),  # One host thread runs every lane.
        (r"\btail call\b", "call"),
        (r"@llvm\.fmuladd\.", "@llvm.fma."),  # The GPU always fuses it.
    ):
        module = re.sub(pattern, replacement, module)
    module = re.sub(
        r"@llvm\.(mem|lifetime)[\w.]*", lambda name: re.sub(r"\.p\d", ".p0", name[0]), module
    )
    module = ASSEMBLY.sub(lambda statement: _assembly(statement, called), module)
    if re.search(r"call .* asm ", module):
        raise NoModelError("inline assembly with operands has no model")
    module = DECLARATION.sub(lambda declaration: _stand_in(declaration, called), module)
    if "@llvm.trap()" in module:
        called["trap"] = ""
    module = module.replace("@llvm.amdgcn.", "@amdgcn.").replace("@llvm.trap()", "@sim_trap()")

    declarations = [f"declare void @sim_{name}({types})" for name, types in called.items()]
    declarations.append("declare ptr @llvm.returnaddress(i32)")
    # Intrinsics that differed only in an address space, or in being fused, now have one name.
    declarations += re.findall(r"(?m)^declare .*", module)
    unique = {line.split("@")[1].split("(")[0]: line for line in declarations}
    body = re.sub(r"(?m)^declare .*", "", module)
    return "\n".join([body, *unique.values(), *added, *_registration(unit, lds, len(added)), ""])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("result", type=Path)
    options = parser.parse_args()
    try:
        options.result.write_text(retarget(options.source.read_text(), options.source.stem))
    except NoModelError as error:
        sys.exit(f"{options.source}: {error}")


if __name__ == "__main__":
    main()
