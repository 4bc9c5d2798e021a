"""The support table leaves nothing out, and says what the back ends really do."""

import pytest
import torch

import genai_ops
from genai_ops.nn import ALL_RECIPES
from samples import OPS, sample
from tools import support
from tools.architectures import architectures


def test_it_has_every_op_recipe_and_architecture():
    rows = support.rows()
    assert sorted(name for row in rows for name in row.names if name in OPS) == sorted(OPS)
    layers = [row.format for row in rows if row.names == ["QuantizedLinear"]]
    assert sorted(", ".join(layers).split(", ")) == sorted(ALL_RECIPES)
    heading = support.table().splitlines()[0]
    assert all(name in heading for kind in ("ck", "cutlass") for name in architectures(kind))


@pytest.mark.parametrize("column", support.columns(), ids=lambda column: column["title"])
def test_an_op_is_refused_only_where_it_says_so(column):
    if column["backend"] not in genai_ops.backends():  # Under --need, that has failed the run.
        pytest.skip(f"{column['backend']} is not built")
    for row in support.rows():
        with genai_ops.use_backend(column["backend"]):
            try:
                getattr(torch.ops.genai_ops, row.example)(**sample(row.example))
                is_refused = False
            except (RuntimeError, ValueError):
                is_refused = True
        assert is_refused == (support.level(column, row.kind) == "no"), row
