"""The ops that share out sparse features among the shards of their tables."""

from torch import Tensor

from genai_ops import _core
from genai_ops._arrays import takes_arrays
from genai_ops._eager import are_unobserved
from genai_ops._registry import ops


@takes_arrays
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
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """Cuts each bag into one for each of `my_size` buckets, keeping the order of its indices.

    Returns the new lengths, indices, weights and positions, and, with `sequence`, where each index
    went. docs/bucketize.md has the rule that picks a bucket.
    """
    return ops.block_bucketize_sparse_features.default(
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
        keep_orig_idx,
        total_num_blocks,
        keep_orig_idx_per_feature,
    )


@takes_arrays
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
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    """As `block_bucketize_sparse_features`, with a sixth result: each index's bucket."""
    return ops.block_bucketize_sparse_features_inference.default(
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
        return_bucket_mapping,
        keep_orig_idx,
        total_num_blocks,
        keep_orig_idx_per_feature,
    )


@takes_arrays
def populate_bucketized_permute(
    lengths: Tensor, bucketized_lengths: Tensor, bucket_mapping: Tensor
) -> Tensor:
    """Where each index went, from the lengths before and after, and each index's bucket."""
    direct = are_unobserved(lengths, bucketized_lengths, bucket_mapping)
    op = _core.populate_bucketized_permute if direct else ops.populate_bucketized_permute.default
    return op(lengths, bucketized_lengths, bucket_mapping)
