"""What the styles of parallelism share."""

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement


def as_dtensor(
    local: Tensor, mesh: DeviceMesh, placement: Placement, shape: tuple[int, ...]
) -> DTensor:
    """The shape is needed where the shards differ in size."""
    whole = torch.empty(shape, device="meta")
    return DTensor.from_local(local, mesh, [placement], shape=whole.shape, stride=whole.stride())
