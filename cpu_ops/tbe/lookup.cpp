// The loop around the lookup kernels. A task turns a run of one feature's indices into the
// addresses of rows, checking them on the way, and hands those to the kernel for the table's format
// and width.
#include <cstring>
#include <mutex>

#include "core/huge_pages.h"
#include "cpu_ops/memory.h"
#include "cpu_ops/ops.h"
#include "cpu_ops/parallel.h"

namespace genai_ops::cpu {
namespace {

constexpr int64_t kTaskRows = 1024, kMostBags = 1024, kMostAhead = 64;
constexpr int64_t kSumsFloats = 1024;  // They stay in L1 until they are rounded.

struct Task {
  const TbeFeature* feature;
  int64_t first_bag, bags;  // Unused with no pooling.
  int64_t first, rows;      // Of the indices.
};

std::vector<Task> tasks_of(const TbeProblem& p) {
  std::vector<Task> tasks;
  for (int64_t f = 0; f < p.feature_count; ++f) {
    const int64_t end_bag = (f + 1) * p.batch, end = p.offsets[end_bag];
    if (p.pooling == Pooling::none) {
      for (int64_t at = p.offsets[f * p.batch]; at < end; at += kTaskRows) {
        tasks.push_back({p.features + f, 0, 0, at, std::min(kTaskRows, end - at)});
      }
      continue;
    }
    const int64_t rows = end - p.offsets[f * p.batch];
    const int64_t step = std::clamp<int64_t>(kTaskRows * p.batch / (rows + 1), 1, kMostBags);
    for (int64_t bag = f * p.batch; bag < end_bag; bag += step) {
      const int64_t bags = std::min(step, end_bag - bag), first = p.offsets[bag];
      tasks.push_back({p.features + f, bag, bags, first, p.offsets[bag + bags] - first});
    }
  }
  return tasks;
}

// Enough bytes on their way to hide memory's latency, and few enough to stay in L1.
int64_t rows_ahead(const TbeFeature& feature, int fewest, const char* choice) {
  int chosen;
  if (*choice && std::sscanf(choice, "prefetch%d", &chosen) == 1)
    return std::clamp<int64_t>(chosen, 1, kMostAhead);
  return std::clamp<int64_t>(8192 / feature.table.row_bytes, fewest, 32);
}

// One thread's work, and its scratch space.
class Looker {
 public:
  Looker(const TbeKernels& kernels, const TbeProblem& problem, int64_t most_rows, int64_t widest,
         uint8_t* space)
      : kernels_(kernels),
        p_(problem),
        sums_(reinterpret_cast<float*>(space)),
        zeros_(space + sums_bytes(widest)),
        offsets_(reinterpret_cast<int64_t*>(zeros_ + sums_bytes(widest))),
        rows_(reinterpret_cast<const uint8_t**>(offsets_ + kOffsets)),
        weights_(reinterpret_cast<float*>(rows_ + most_rows + kMostAhead)) {
    std::memset(zeros_, 0, 4 * sums_stride(widest));
  }

  static int64_t bytes(int64_t most_rows, int64_t widest) {
    return round_up(2 * sums_bytes(widest) + 8 * (kOffsets + kMostAhead) + 12 * most_rows,
                    kCacheLine);
  }

  void run(const Task& task, const char* choice) {
    const TbeFeature& feature = *task.feature;
    const TableRows rows{rows_, rows_ahead(feature, kernels_.fewest_ahead, choice), feature.dim,
                         p_.fp8};
    // The first rows are on their way while the others are being found.
    for (int64_t i = 0; i < std::min(rows.ahead, task.rows); ++i) {
      const int64_t row = row_for(feature, p_.bounds, p_.indices[task.first + i]);
      if (row == kPruned) continue;
      __builtin_prefetch(feature.table.row(row));
      __builtin_prefetch(feature.table.row(row + 1) - 1);
    }
    if (p_.weights && task.rows) std::memcpy(weights_, p_.weights + 4 * task.first, 4 * task.rows);
    const bool all_plain = p_.indices.dtype == Dtype::i32 ? find_plain_rows<int32_t>(task)
                                                          : find_plain_rows<int64_t>(task);
    if (!all_plain) find_rows(task);
    std::fill_n(rows_ + task.rows, rows.ahead, zeros_);
    if (p_.pooling == Pooling::none) return copy(task, rows);
    for (int64_t i = 0; i <= task.bags; ++i)
      offsets_[i] = p_.offsets[task.first_bag + i] - task.first;
    pool(feature, rows, task.bags, p_.y.row(task.first_bag % p_.batch));
  }

  uint64_t fault_count = 0, first_fault = 0;

 private:
  static constexpr int64_t kOffsets = std::max(kTaskRows, kMostBags) + 1;
  static int64_t sums_bytes(int64_t widest) {
    return 4 * std::max(kSumsFloats, sums_stride(widest));
  }

  // Gives up at the first index that is not simply a row's number.
  template <class Index>
  bool find_plain_rows(const Task& task) {
    const TbeFeature feature = *task.feature;
    if (feature.remapping.data || feature.limit != feature.rows) return false;
    const uint8_t* const indices = p_.indices.data + task.first * sizeof(Index);
    const uint8_t** const rows = rows_;
#pragma GCC unroll 4
    for (int64_t i = 0, count = task.rows; i < count; ++i) {
      const int64_t index = read<Index>(indices, i);
      if (uint64_t(index) >= uint64_t(feature.rows)) return false;
      rows[i] = feature.table.row(index);
    }
    return true;
  }

  void find_rows(const Task& task) {
    const TbeFeature feature = *task.feature;
    for (int64_t i = 0, at = task.first; i < task.rows; ++i, ++at) {
      const int64_t index = p_.indices[at], row = row_for(feature, p_.bounds, index);
      if (!is_good_index(feature, index)) {
        ++fault_count, first_fault = std::max<uint64_t>(first_fault, p_.index_count - at);
        if (repairs_indices(feature, p_.bounds)) p_.indices.set(at, 0);
      }
      rows_[i] = row == kPruned ? zeros_ : feature.table.row(row);
      if (row == kPruned) weights_[i] = 0;
    }
  }

  void pool(const TbeFeature& feature, const TableRows& rows, int64_t count, uint8_t* y) {
    const PoolKernel kernel = kernels_.pool(feature.format, feature.dim);
    const int64_t step = std::max<int64_t>(kSumsFloats / sums_stride(feature.dim), 1);
    y += feature.column * size_of(p_.y_dtype);
    for (int64_t bag = 0; bag < count; bag += step) {
      const Bags bags{rows, p_.weights ? weights_ : nullptr, offsets_ + bag,
                      std::min(step, count - bag)};
      kernel(bags, sums_);
      kernels_.finish(bags, sums_, p_.pooling == Pooling::mean,
                      {y + bag * p_.y.row_bytes, p_.y.row_bytes}, p_.y_dtype);
    }
  }

  void copy(const Task& task, const TableRows& rows) {
    const TbeFeature& feature = *task.feature;
    const Matrix y{p_.y.row(task.first), p_.y.row_bytes};
    if (p_.y_dtype == Dtype::u8) {
      for (int64_t i = 0; i < task.rows; ++i) {
        for (int64_t at = 0; at < y.row_bytes; at += kCacheLine)
          __builtin_prefetch(rows_[i + rows.ahead] + at);
        std::memcpy(y.row(i), rows_[i], y.row_bytes);
      }
    } else if (const CopyKernel kernel = kernels_.copy(feature.format, feature.dim, p_.y_dtype)) {
      kernel(rows, task.rows, y);
    } else {
      for (int64_t i = 0; i <= task.rows; ++i) offsets_[i] = i;
      pool(feature, rows, task.rows, y.data);
    }
  }

  const TbeKernels& kernels_;
  const TbeProblem& p_;
  float* sums_;
  uint8_t* zeros_;  // A row of any format that adds nothing.
  int64_t* offsets_;
  const uint8_t** rows_;
  float* weights_;
};

bool has_good_offsets(const TbeProblem& p) {
  int64_t before = 0;
  bool good = p.is_good_offset(p.bags());
  for (int64_t bag = 0; bag <= p.bags(); ++bag)
    good &= before <= p.offsets[bag], before = p.offsets[bag];
  return good;
}

// Indices before the first bag or after the last belong to no table.
void clear_unused_rows(const TbeProblem& p) {
  const int64_t first = p.offsets[0], end = p.offsets[p.bags()];
  std::fill(p.y.row(0), p.y.row(first), 0);
  std::fill(p.y.row(end), p.y.row(p.index_count), 0);
}

}  // namespace

void tbe(const Kernels& kernels, const TbeProblem& p, const Launch& launch) {
  if (!has_good_offsets(p) && !p.repair_offsets()) return;
  // A fresh result's page faults would take longer than the lookup.
  use_huge_pages(p.y.data, p.y.row_bytes * (p.pooling == Pooling::none ? p.index_count : p.batch));
  if (p.pooling == Pooling::none) clear_unused_rows(p);
  const std::vector<Task> tasks = tasks_of(p);
  int64_t most_rows = 0, widest = 0;
  double traffic = 0;
  for (const Task& task : tasks) {
    most_rows = std::max(most_rows, task.rows),
    widest = std::max<int64_t>(widest, task.feature->dim);
    traffic += double(task.rows + task.bags) * (task.feature->dim + kCacheLine);
  }
  const int threads = threads_for(traffic, launch.threads);
  const int64_t bytes = Looker::bytes(most_rows, widest);
  const Scratch scratch(threads * bytes);
  TaskQueue queue(threads);
  queue.reset(tasks.size());
  std::mutex reporting;
  run_team(threads, [&](Worker worker) {
    Looker looker(kernels.tbe, p, most_rows, widest, scratch.data() + worker.index * bytes);
    queue.drain(worker, [&](int64_t task) { looker.run(tasks[task], launch.choice); });
    if (!looker.fault_count) return;
    const std::lock_guard lock(reporting);
    *p.fault_count += looker.fault_count;
    p.first_faults[1] = std::max(p.first_faults[1], looker.first_fault);
  });
}

}  // namespace genai_ops::cpu
