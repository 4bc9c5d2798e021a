import pytest

from genai_ops.bench import machine, roofline


@pytest.fixture
def quickly(monkeypatch):
    """Options for a run in this process, on a machine of tiny caches."""
    monkeypatch.setattr(machine, "cold_bytes", lambda: 1 << 20)
    monkeypatch.setattr(
        roofline,
        "measure",
        lambda _: {"memory": 1e10} | dict.fromkeys(("float", "fp8", "int8"), 1e11),
    )
    return ["--backend", "cpu", "--processes", "1", "--seconds", "0", "--threads", "1"]
