// A stable counting sort, as routing needs it.
#pragma once

#include <cstdint>
#include <numeric>
#include <span>
#include <vector>

namespace genai_ops::cpu {

// Items by key, and in their own order within a key. Those whose key is -1 are left out.
struct Sorted {
  Sorted(std::span<const int64_t> keys, int64_t key_count) : starts(key_count + 1) {
    for (const int64_t key : keys) starts[key + 1] += key >= 0;
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    items.resize(starts.back());
    std::vector<int64_t> next = starts;
    for (size_t item = 0; item < keys.size(); ++item) {
      if (keys[item] >= 0) items[next[keys[item]]++] = item;
    }
  }

  std::vector<int64_t> starts;  // Where each key's items start, and then where the last ones end.
  std::vector<int64_t> items;
};

}  // namespace genai_ops::cpu
