from contextlib import ExitStack

import pytest

import genai_ops
from genai_ops._backends import LIBRARIES
from simulated import HOPPER, WAVE32


@pytest.fixture
def simulated_as():
    """Switches to an architecture's simulator. Under --need, a missing one has failed the run."""
    with ExitStack() as stack:

        def switch(architecture):
            name = {"sm_90a": HOPPER, "wave32": WAVE32}.get(architecture, f"ck-sim-{architecture}")
            if isinstance(LIBRARIES[name].loaded, str):
                pytest.skip(LIBRARIES[name].loaded)
            stack.enter_context(genai_ops.use_backend(name))
            return name

        yield switch
