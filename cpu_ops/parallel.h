// Parallel loops. Torch's CPU builds use OpenMP too, so these run on the threads of its pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace genai_ops::cpu {

#ifdef _OPENMP
inline constexpr bool kThreaded = true;
#else
inline constexpr bool kThreaded = false;
#endif

// One thread or all of them: libgomp ends the threads that a smaller team leaves out, and would
// start them again for the next call. `bytes` is roughly the memory traffic that the work equals.
inline int threads_for(double bytes, int available) {
  constexpr double kWorthWaking = 64 * 1024;
  return kThreaded && bytes >= kWorthWaking ? std::max(available, 1) : 1;
}

// A thread's view of a parallel region.
struct Worker {
  int index, team_size;

  void wait_for_team() const {
#ifdef _OPENMP
    if (team_size > 1) {
#pragma omp barrier
    }
#endif
  }

  // This thread's even share of [0, count).
  int64_t share_begin(int64_t count) const { return count * index / team_size; }
  int64_t share_end(int64_t count) const { return count * (index + 1) / team_size; }
};

// The team may be smaller than `threads`. `body` must not throw.
template <class Body>
void run_team([[maybe_unused]] int threads, const Body& body) {
#ifdef _OPENMP
  if (threads > 1) {
#pragma omp parallel num_threads(threads)
    body(Worker{omp_get_thread_num(), omp_get_num_threads()});
    return;
  }
#endif
  body(Worker{0, 1});
}

// Calls body(i) for each i below `count`.
template <class Body>
void parallel_for(int64_t count, int threads, const Body& body) {
  run_team(count > 1 ? threads : 1, [&](Worker worker) {
    for (int64_t i = worker.share_begin(count), end = worker.share_end(count); i < end; ++i) {
      body(i);
    }
  });
}

// The block of a pass that holds a unit or a task, where each has those from its `first` on.
template <class Pass, class Block>
const Block& find_block(const Pass& pass, int64_t Block::* first, int64_t index) {
  const auto starts_later = [&](int64_t i, const Block& block) { return i < block.*first; };
  return std::upper_bound(pass.blocks.begin(), pass.blocks.end(), index, starts_later)[-1];
}

// Hands out tasks. Each thread takes a run of neighbours, so that what it prefetches past the end
// of one task is the start of its next, and then helps with the runs of the others.
class TaskQueue {
 public:
  explicit TaskQueue(int threads) : runs_(threads) {}

  // Not safe while tasks are being taken.
  void reset(int64_t count) {
    const int threads = int(runs_.size());
    for (int i = 0; i < threads; ++i) {
      runs_[i].next.store(Worker{i, threads}.share_begin(count), std::memory_order_relaxed);
      runs_[i].end = Worker{i, threads}.share_end(count);
    }
  }

  template <class Body>
  void drain(Worker worker, const Body& body) {
    for (size_t i = 0; i < runs_.size(); ++i) {
      Run& run = runs_[(worker.index + i) % runs_.size()];
      while (run.next.load(std::memory_order_relaxed) < run.end) {
        const int64_t task = run.next.fetch_add(1, std::memory_order_relaxed);
        if (task < run.end) body(task);
      }
    }
  }

 private:
  struct alignas(64) Run {
    std::atomic<int64_t> next;
    int64_t end;
  };
  std::vector<Run> runs_;
};

}  // namespace genai_ops::cpu
