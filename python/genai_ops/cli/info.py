"""Show the build, the back ends, the devices, and why any is unavailable."""

import argparse
import os
import platform

import torch

import genai_ops
from genai_ops import _core
from genai_ops._backends import LIBRARIES
from genai_ops._libraries import build_record
from genai_ops.bench.machine import cpu_name
from genai_ops.cli.amd_devices import amd_devices


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)


def run(_: argparse.Namespace) -> int:
    lines = {
        "genai-ops": f"{genai_ops.__version__}, built with {_core.COMPILER}",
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
    if "missing" not in (ck := build_record()["ck"]):
        match = "those of the pin" if ck["is_pinned"] else "not those recorded for the pin"
        lines["CK"] = f"from {ck['origin']}; its headers are {match}, {ck['pin']}"
        lines["CK headers"] = f"sha256 {ck['headers_sha256']}"
        lines["HIP compiler"] = f"from {ck['compiler']}"
    devices = amd_devices()
    if isinstance(devices, str):
        lines["AMD devices"] = devices
    else:
        lines |= {f"AMD device {index}": line for index, line in enumerate(devices)}
    for label, value in lines.items():
        print(f"{label:<15} {value}")
    return 0
