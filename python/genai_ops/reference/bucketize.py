"""The bucketize ops, as a stable sort of Python integers."""

from bisect import bisect_right

import torch
from torch import Tensor


def _destination(
    index: int, size: int, blocks: int, buckets: int, starts: list[int], top: int
) -> tuple[int, int]:
    if starts:
        block = (
            bisect_right(starts, index if size else index % blocks * starts[-1] % top // blocks) - 1
        )
        if block >= buckets:
            return index % buckets, index // (buckets if size else blocks)
        return block, index - starts[block] if size else index // blocks
    if index < size * blocks:
        return divmod(index, size * blocks // buckets)
    return index % blocks // (blocks // buckets), index // blocks


def _bags(lengths: Tensor) -> Tensor:
    return torch.arange(lengths.numel(), device=lengths.device).repeat_interleave(lengths.flatten())


def block_bucketize_sparse_features_inference(
    lengths: Tensor,
    indices: Tensor,
    bucketize_pos: bool,
    sequence: bool,
    block_sizes: Tensor,
    my_size: int,
    weights: Tensor | None = None,
    batch_size_per_feature: Tensor | None = None,
    max_B: int = -1,
    block_bucketize_pos: list[Tensor] | None = None,
    return_bucket_mapping: bool = False,
    keep_orig_idx: bool = False,
    total_num_blocks: Tensor | None = None,
    keep_orig_idx_per_feature: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    sizes, bags, top = block_sizes.tolist(), _bags(lengths), 256 ** indices.element_size()
    if batch_size_per_feature is None:
        batch_size_per_feature = torch.full_like(block_sizes, lengths.numel() // max(len(sizes), 1))
    counts = [my_size] * len(sizes) if total_num_blocks is None else total_num_blocks.tolist()
    keeps = (
        [keep_orig_idx] * len(sizes)
        if keep_orig_idx_per_feature is None
        else keep_orig_idx_per_feature.tolist()
    )
    starts = [each.tolist() for each in block_bucketize_pos or []] or [[]] * len(sizes)
    buckets, values = [], []
    for index, f in zip(
        indices.flatten().tolist(), _bags(batch_size_per_feature)[bags].tolist(), strict=True
    ):
        bucket, new = _destination(index % top, sizes[f], counts[f], my_size, starts[f], top)
        buckets.append(bucket)
        values.append(index if keeps[f] else new - top * (2 * new >= top))
    mapping = indices.new_tensor(buckets)
    new_bags = mapping.long() * lengths.numel() + bags
    order = new_bags.argsort(stable=True)
    positions = torch.arange(len(bags), device=bags.device) - torch.searchsorted(bags, bags)
    return (
        new_bags.bincount(minlength=my_size * lengths.numel()).to(lengths.dtype),
        indices.new_tensor(values)[order].view(indices.shape),
        None if weights is None else weights.flatten()[order].view(weights.shape),
        positions[order].to(indices.dtype).view(indices.shape) if bucketize_pos else None,
        order.argsort().to(indices.dtype).view(indices.shape) if sequence else None,
        mapping.view(indices.shape) if return_bucket_mapping else None,
    )


def block_bucketize_sparse_features(
    lengths: Tensor,
    indices: Tensor,
    bucketize_pos: bool,
    sequence: bool,
    block_sizes: Tensor,
    my_size: int,
    weights: Tensor | None = None,
    batch_size_per_feature: Tensor | None = None,
    max_B: int = -1,
    block_bucketize_pos: list[Tensor] | None = None,
    keep_orig_idx: bool = False,
    total_num_blocks: Tensor | None = None,
    keep_orig_idx_per_feature: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    return block_bucketize_sparse_features_inference(
        lengths,
        indices,
        bucketize_pos,
        sequence,
        block_sizes,
        my_size,
        weights,
        batch_size_per_feature,
        max_B,
        block_bucketize_pos,
        False,
        keep_orig_idx,
        total_num_blocks,
        keep_orig_idx_per_feature,
    )[:5]


def populate_bucketized_permute(
    lengths: Tensor, bucketized_lengths: Tensor, bucket_mapping: Tensor
) -> Tensor:
    order = (bucket_mapping.flatten().long() * lengths.numel() + _bags(lengths)).argsort(
        stable=True
    )
    return order.argsort().to(bucket_mapping.dtype).view(bucket_mapping.shape)
