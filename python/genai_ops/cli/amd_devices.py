"""The AMD GPUs that the HIP runtime sees, whether or not torch can use them."""

import importlib


def amd_devices() -> list[str] | str:
    """A line for each, or why there are none to list."""
    try:
        hip = importlib.import_module("hip").hip
    except (ImportError, AttributeError):
        return "to list them, run `pip install hip-python`"
    try:
        status, count = hip.hipGetDeviceCount()
    except RuntimeError:  # hip-python loads the runtime on the first call.
        return "none: hip-python cannot load libamdhip64.so, so ROCm is not on the library path"
    if status != hip.hipError_t.hipSuccess or not count:
        return f"none: the HIP runtime answers {status.name}"
    lines = []
    for index in range(count):
        try:
            status, properties = hip.hipGetDeviceProperties(index)
        except TypeError:  # Older releases fill a structure of the caller's.
            properties = hip.hipDeviceProp_t()
            (status,) = hip.hipGetDeviceProperties(properties, index)
        if status != hip.hipError_t.hipSuccess:
            lines.append(f"the HIP runtime answers {status.name}")
            continue
        name, architecture = _text(properties.name), _text(properties.gcnArchName).split(":")[0]
        lines.append(f"{name}, {architecture}, {properties.multiProcessorCount} compute units")
    return lines


def _text(field: object) -> str:
    text = field.decode(errors="replace") if isinstance(field, bytes) else str(field)
    return text.partition("\0")[0]
