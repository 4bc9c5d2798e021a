// Takes a list to the device as kernels' arguments. A graph can capture those, and not a copy from
// memory that the host will reuse.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

namespace genai_ops::gpu {

// A kernel's arguments may take 4096 bytes, of which HIP wants 256.
template <class Item>
struct Batch {
  Item items[3328 / sizeof(Item)];
};

// Calls launch(a batch, the index of its first item, how many it holds).
template <class Item, class Launch>
void in_batches(std::span<const Item> items, const Launch& launch) {
  Batch<Item> batch{};
  for (size_t first = 0; first < items.size(); first += std::size(batch.items)) {
    const int64_t count = std::min(std::size(batch.items), items.size() - first);
    std::copy_n(items.begin() + first, count, batch.items);
    launch(batch, int64_t(first), count);
  }
}

}  // namespace genai_ops::gpu
