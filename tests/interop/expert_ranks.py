"""What each rank runs: experts that are spread over processes. It takes a folder of models."""

import copy
import os
import sys
from pathlib import Path

import pytest
import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import parallelize_module
from transformers.distributed import DistributedConfig

from genai_ops import load_model
from genai_ops.checkpoints.files import Tensors
from genai_ops.nn import QuantizedExperts
from genai_ops.nn.parallel import ExpertParallel
from models import distance, logits

folder, rank, ranks = Path(sys.argv[1]), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
distributed.init_process_group(
    "gloo", f"file://{folder}/store-{ranks}", rank=rank, world_size=ranks
)
read, real_read = [], Tensors.read


def counting(tensors, name, part=None):
    tensor = real_read(tensors, name, part)
    read.append(tensor.nbytes * (".experts." in name))
    return tensor


def load(name, recipe, **options):
    """With the bytes of experts that it has read."""
    read.clear()
    return load_model(folder / name, recipe=recipe, **options), sum(read)


def check(name, recipe=None, tp_plan=None, **options):
    spread = DistributedConfig(tp_size=ranks, ep_size=ranks, tp_plan=tp_plan or {}, **options)
    (whole, of_all), (model, of_one) = (
        load(name, recipe),
        load(name, recipe, distributed_config=spread),
    )
    assert of_one * ranks == of_all, (name, of_one, of_all)
    assert model.num_parameters() == whole.num_parameters()
    assert distance(logits(model), logits(whole)) < 1e-2, name
    with torch.no_grad():  # Its two experts leave a rank with no token, as does the token itself.
        one = torch.tensor([[7]])
        assert distance(model(one).logits, whole(one).logits) < 1e-2, name
    return whole, model


Tensors.read = counting
check("GptOss-mxfp4")
check("Qwen3Moe", "int4", ep_implementation="all_to_all")
home = "model.layers.*.feed_forward.experts"
plan = {f"{home}.gate_up_proj": "grouped_gemm", f"{home}.down_proj": "grouped_gemm"}
check(
    "Llama4",
    "rowwise",
    ep_plan=plan | {home: "ep_dispatch_experts"},
    ep_implementation="all_to_all",
)
whole, spread_by_transformers = check("Qwen3Moe-rowwise")

# Here each rank has tokens of its own.
mesh = init_device_mesh("cpu", (ranks,))
model = parallelize_module(
    copy.deepcopy(whole), mesh, {"model.layers.*.mlp.experts": ExpertParallel()}
)
tokens = torch.arange(rank, 60, 5 + rank)[None]
assert distance(model(tokens).logits, whole(tokens).logits) < 1e-4
ours, theirs = (each.model.layers[0].mlp.experts for each in (model, whole))
assert isinstance(ours, QuantizedExperts)
assert ours.up_proj.num_experts * ranks == theirs.num_experts
state = ours.state_dict()
assert torch.equal(state["up_proj.weight_scale"].full_tensor(), theirs.up_proj.weight_scale)
ours.load_state_dict(state)
# Rank 0 has no token, and no token takes an expert of the last rank.
given = (
    torch.randn(3 * rank, 64),
    torch.zeros(3 * rank, 2, dtype=torch.int64),
    torch.rand(3 * rank, 2),
)
torch.testing.assert_close(ours(*given), theirs(*given))
with pytest.raises(ValueError, match="top_k_index on rank 1 has an index outside"):
    ours(given[0], given[1] - int(rank == 1), given[2])

distributed.barrier()
if rank == 1:
    os._exit(0)
for each in (model, spread_by_transformers)[ranks // 4 :][:1]:
    with pytest.raises(RuntimeError, match=r"(?i)connection (closed|reset)|broken pipe"):
        each(tokens[:, :2] * 0)
print("done", flush=True)
os._exit(0)
