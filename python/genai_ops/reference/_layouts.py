"""How scales and groups map to elements."""

from itertools import accumulate, pairwise

import torch
from torch import Tensor


def spread_scales(scale: Tensor, x: Tensor, block_m: int, block_k: int) -> Tensor:
    """The scale of each element of `x`, from one for each block of its rows and columns."""
    m, k = x.shape[:-1].numel(), x.shape[-1]
    rows, columns = torch.arange(m, device=x.device), torch.arange(k, device=x.device)
    blocks = scale.reshape(-(-m // block_m), -(-k // block_k))
    return blocks[rows // block_m][:, columns // block_k].reshape(x.shape)


def group_slices(sizes: Tensor) -> list[slice]:
    return [slice(*ends) for ends in pairwise(accumulate(sizes.tolist(), initial=0))]
