// The descriptors of the bucketize ops, and the rule that sends an index to its bucket.
#pragma once

#include "core/arrays.h"

namespace genai_ops {

// Where a feature's uneven blocks start.
struct BlockStarts {
  Counts values;
  int64_t count;
};

// Each bag becomes one bag for each bucket, in the same order. Buckets come one after another.
struct BucketizeProblem {
  int64_t bags, index_count, features, buckets;
  Counts lengths, indices;
  const uint8_t* weights;  // One of `weight_bytes` for each index.
  int64_t weight_bytes;
  // One for each feature. Only `block_sizes` is always there.
  Counts block_sizes, batch_sizes, block_counts;
  const uint8_t* keeps_indices;
  const BlockStarts* block_starts;  // On the host, and pointing at the device.
  bool keeps_all_indices;

  Integers new_lengths, new_indices, new_positions, permute, mapping;
  uint8_t* new_weights;

  GENAI_ANYWHERE void move_weight(int64_t from, int64_t to) const {
    if (weight_bytes == 4) return write(new_weights, to, read<uint32_t>(weights, from));
    if (weight_bytes == 2) return write(new_weights, to, read<uint16_t>(weights, from));
    write(new_weights, to, read<uint64_t>(weights, from));
  }
};

// The `permute` of a BucketizeProblem, from its `mapping`.
struct PermuteProblem {
  int64_t bags, index_count, buckets;
  Counts lengths, new_lengths, mapping;
  Integers permute;
};

struct Destination {
  uint64_t bucket, index;
};

// Indices are read as unsigned. Whatever the sizes hold, the bucket is a real one.
struct BucketRule {
  GENAI_ANYWHERE BucketRule(const BucketizeProblem& p, int64_t feature, BlockStarts block_starts)
      : starts(block_starts),
        buckets(p.buckets),
        block(p.block_sizes.clamped(feature, 0, INT64_MAX)),
        blocks(p.block_counts.data ? p.block_counts.clamped(feature, 1, INT64_MAX) : buckets),
        mask(p.indices.dtype == Dtype::i32 ? UINT32_MAX : UINT64_MAX),
        keeps_index(p.keeps_indices ? p.keeps_indices[feature] : p.keeps_all_indices) {
    if (!starts.count) blocks = (blocks < buckets ? 1 : blocks / buckets) * buckets;
    const uint64_t own_blocks = starts.count ? 1 : blocks / buckets;
    covers_all = block > UINT64_MAX / blocks;
    end = covers_all ? UINT64_MAX : block * blocks;
    span = starts.count || block > UINT64_MAX / own_blocks ? 0 : block * own_blocks;
  }

  GENAI_ANYWHERE Destination operator()(int64_t signed_index) const {
    const uint64_t index = signed_index & mask;
    const Destination to = starts.count ? uneven(index) : even(index);
    return {to.bucket, keeps_index ? index : to.index};
  }

  GENAI_ANYWHERE Destination even(uint64_t index) const {
    if (index >= end && !covers_all) return {index % blocks / (blocks / buckets), index / blocks};
    return span ? Destination{index / span, index % span} : Destination{0, index};
  }

  // Blocks of size 0 spread the indices over the whole range first.
  GENAI_ANYWHERE Destination uneven(uint64_t index) const {
    const auto start = [&](int64_t i) { return starts.values[i] & mask; };
    const uint64_t key = block ? index : (index % blocks * start(starts.count - 1) & mask) / blocks;
    uint64_t low = 0;
    for (uint64_t high = starts.count; high - low > 1;) {
      const uint64_t middle = (low + high) / 2;
      if (start(middle) <= key) {
        low = middle;
      } else {
        high = middle;
      }
    }
    const bool inside = low < buckets;
    return {inside ? low : index % buckets, !block   ? index / blocks
                                            : inside ? index - start(low)
                                                     : index / buckets};
  }

  BlockStarts starts;
  uint64_t buckets, block, blocks, mask;
  bool keeps_index, covers_all;
  // The indices that all even blocks cover, and those of one bucket, or 0 for more than there are.
  uint64_t end, span;
};

}  // namespace genai_ops
