"""Show the build, the back ends, the devices, and why any is unavailable."""

import argparse
import os
import platform

import torch

import genai_ops
from genai_ops.cli.amd_devices import amd_devices
from genai_ops.cli.output import complain
from genai_ops.runtime import core
from genai_ops.runtime.backends import LIBRARIES
from genai_ops.runtime.host import cpu_name
from genai_ops.runtime.libraries import FOLDER, build_record


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cmake-dir",
        action="store_const",
        dest="run",
        const=_print_cmake_dir,
        help="print only the folder of the CMake package, for -Dgenai_ops_DIR",
    )
    parser.set_defaults(run=run)


def _print_cmake_dir(_: argparse.Namespace) -> int:
    if not (FOLDER / "cmake").is_dir():
        complain("--cmake-dir: this build has no C library, since GENAI_OPS_C_LIBRARY was OFF")
        return 2
    print(FOLDER / "cmake")
    return 0


def run(_: argparse.Namespace) -> int:
    lines = {
        "genai-ops": f"{genai_ops.__version__}, built with {core.COMPILER}",
        "python": platform.python_version(),
        "torch": torch.__version__,
        "processor": cpu_name(),
        "threads": str(torch.get_num_threads()),
    }
    if limit := os.environ.get("GENAI_OPS_ISA"):
        lines["GENAI_OPS_ISA"] = limit
    for name, library in LIBRARIES.items():
        backend = library.loaded
        if isinstance(backend, str):
            status = f"unavailable: {backend}"
        else:
            status = backend.target_name
            if backend.variant != backend.target_name:
                status += f" ({backend.variant})"
            if not backend.threaded:
                status += ", built without OpenMP"
        lines[f"back end {name}"] = status
    for name, record in build_record().items():
        if "missing" in record:
            continue
        label = name.upper()
        match = "those of the pin" if record["is_pinned"] else "not those recorded for the pin"
        lines[label] = f"from {record['origin']}; its headers are {match}, {record['pin']}"
        lines[f"{label} headers"] = f"sha256 {record['headers_sha256']}"
        lines[f"{label} compiler"] = record["compiler"]
    for index in range(torch.cuda.device_count() if torch.version.cuda else 0):
        gpu = torch.cuda.get_device_properties(index)
        kernels = "CUTLASS's" if (gpu.major, gpu.minor) == (9, 0) else "the portable"
        lines[f"NVIDIA device {index}"] = (
            f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} multiprocessors; "
            f"takes {kernels} GEMMs"
        )
    devices = amd_devices()
    if isinstance(devices, str):
        lines["AMD devices"] = devices
    else:
        lines |= {f"AMD device {index}": line for index, line in enumerate(devices)}
    for label, value in lines.items():
        print(f"{label:<15} {value}")
    return 0
