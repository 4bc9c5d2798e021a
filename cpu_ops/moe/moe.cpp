// A mixture of experts. Tokens run in chunks. A chunk's pairs are sorted by expert, and go through
// every step a batch of experts at a time, so that what lies between the steps stays in cache.
#include "core/moe.h"

#include <cstring>

#include "cpu_ops/memory.h"
#include "cpu_ops/moe/projections.h"
#include "cpu_ops/moe/sort.h"
#include "cpu_ops/ops.h"
#include "cpu_ops/parallel.h"

namespace genai_ops::cpu {
namespace {

constexpr int64_t kBatchRows = 512, kSumsBytes = 16 << 20;
// Each chunk reads the weights again, which costs little once an expert has this many rows.
constexpr int64_t kEnoughRows = 64, kMostChunkTokens = 8192;

int64_t chunk_tokens(const MoeProblem& p) {
  const int64_t fitting = kSumsBytes / (kScaleBytes * std::max<int64_t>(p.down.weights.n, 1));
  const int64_t enough = ceil_div(kEnoughRows * p.experts(), std::max<int64_t>(p.top_k, 1));
  return std::min({std::max({fitting, enough, int64_t{1}}), kMostChunkTokens, p.tokens});
}

// The expert that each index stands for among those held, or -1.
std::vector<int64_t> local_experts(const MoeProblem& p, const Launch& launch) {
  const Routing& routing = p.routing;
  std::vector<int64_t> local(routing.index_count, -1);
  int64_t count = 0;
  for (int64_t index = 0; index < routing.index_count; ++index) {
    if (!routing.is_local(index)) continue;
    if (count < p.experts()) local[index] = routing.is_compact ? count : index;
    ++count;
  }
  if (routing.is_compact && count != p.experts()) *launch.clamp_flag = 1;
  return local;
}

struct MoeBuffers {
  MoeBuffers(const MoeProblem& p, int64_t tokens, int threads, uint8_t* base) {
    Arena arena(base);
    const int64_t rows = std::min(kBatchRows, tokens * p.top_k), width = p.down.weights.n;
    arena.take_inputs({p.first, size_t(p.first_count)}, rows, first);
    arena.take_inputs({&p.down, 1}, rows, &down);
    products = arena.take(rows, 2 * p.first_width());
    results = arena.take(rows, 2 * width), sums = arena.take(tokens, kScaleBytes * width);
    spare = arena.take_spare_rows(threads);
    bytes = arena.bytes();
  }

  int64_t bytes;
  ProjectionInput first[2], down;
  Matrix products, results;  // Of the first projections and of `down`, in bf16.
  Matrix sums;               // Of the chunk's tokens, in fp32.
  Matrix spare;              // Two rows for each thread.
};

class Batch {
 public:
  Batch(const Kernels& kernels, const MoeProblem& problem, const Launch& launch,
        const MoeBuffers& buffers)
      : all_(kernels),
        kernels_(kernels.quantize),
        p_(problem),
        launch_(launch),
        buffers_(buffers) {}

  int64_t room() const { return kBatchRows - int64_t(rows_.size()); }

  // The pairs count from those of `first_token`.
  void add(int64_t expert, std::span<const int64_t> pairs, int64_t first_token) {
    places_.push_back({expert, {int64_t(rows_.size()), int64_t(pairs.size())}, 0});
    const Routing& routing = p_.routing;
    for (const int64_t pair : pairs) {
      Row& row = rows_.emplace_back(Row{pair / p_.top_k, int32_t(places_.size() - 1), 1});
      if (!routing.weights) continue;
      const int64_t at = (first_token * p_.top_k + pair) * size_of(routing.weight_dtype);
      all_.floats.to_float[routing.weight_dtype](routing.weights + at, weight_, 1);
      row.weight = weight_[0];
    }
  }

  // Adds its results to the sums, and is then empty.
  void run(int64_t first_token) {
    if (rows_.empty()) return;
    const Matrix x{p_.x.row(first_token), p_.x.row_bytes};
    if (p_.first_count) {
      gather(x, {p_.first, size_t(p_.first_count)}, buffers_.first);
      project(all_, {p_.first, size_t(p_.first_count)}, buffers_.first, places_, buffers_.products,
              launch_);
      activate();
    } else {
      gather(x, {&p_.down, 1}, &buffers_.down);
    }
    project(all_, {&p_.down, 1}, &buffers_.down, places_, buffers_.results, launch_);
    add_to_sums();
    rows_.clear(), places_.clear();
  }

 private:
  struct Row {
    int64_t token;  // In the chunk.
    int32_t place;
    float weight;
  };

  // Calls body(a row's index, two spare rows).
  template <class Body>
  void for_rows(int64_t width, const Body& body) const {
    const int64_t count = rows_.size();
    run_team(threads_for(4.0 * count * width, launch_.threads), [&](Worker worker) {
      const Matrix spare{buffers_.spare.row(2 * worker.index), buffers_.spare.row_bytes};
      for (int64_t i = worker.share_begin(count); i < worker.share_end(count); ++i) body(i, spare);
    });
  }

  void gather(Matrix x, std::span<const Projection> projections,
              const ProjectionInput* inputs) const {
    const int64_t k = projections[0].weights.k;
    for_rows(k, [&](int64_t index, Matrix spare) {
      uint8_t* values = x.row(rows_[index].token);
      if (p_.routing.weights_first) {
        kernels_.multiply_row[p_.dtype][p_.dtype](values, rows_[index].weight, spare.data, k);
        values = spare.data;
      }
      prepare_row(kernels_, projections, inputs, place_of(index), index, values, p_.dtype,
                  spare.row(1));
    });
  }

  void activate() const {
    const int64_t inner = p_.inner();
    for_rows(4 * inner, [&](int64_t index, Matrix spare) {
      const uint8_t* const gate = buffers_.products.row(index);
      kernels_.activate(p_.activation, gate, p_.is_gated ? gate + 2 * inner : nullptr, spare.data,
                        inner);
      prepare_row(kernels_, {&p_.down, 1}, &buffers_.down, place_of(index), index, spare.data,
                  Dtype::bf16, spare.row(1));
    });
  }

  const GroupPlace& place_of(int64_t index) const { return places_[rows_[index].place]; }

  // One thread takes all of a token's rows, in the order of their experts, so results repeat.
  void add_to_sums() const {
    const int64_t width = p_.down.weights.n;
    run_team(threads_for(2.0 * rows_.size() * width, launch_.threads), [&](Worker worker) {
      for (size_t i = 0; i < rows_.size(); ++i) {
        const auto [token, _, weight] = rows_[i];
        if (token % worker.team_size != worker.index) continue;
        kernels_.add_row[Dtype::bf16](buffers_.results.row(i),
                                      p_.routing.weights_first ? 1 : weight,
                                      reinterpret_cast<float*>(buffers_.sums.row(token)), width);
      }
    });
  }

  const Kernels& all_;
  const QuantizeKernels& kernels_;
  const MoeProblem& p_;
  const Launch& launch_;
  const MoeBuffers& buffers_;
  std::vector<Row> rows_;
  std::vector<GroupPlace> places_;  // Of each expert's rows.
  float weight_[kWidestVector];
};

}  // namespace

void moe(const Kernels& kernels, const MoeProblem& p, const Launch& launch) {
  const int64_t chunk = chunk_tokens(p), width = p.down.weights.n;
  const int threads = std::max(launch.threads, 1);
  const std::vector<int64_t> local = local_experts(p, launch);
  const Scratch scratch(MoeBuffers(p, chunk, threads, nullptr).bytes, Scratch::kAroundOthers);
  const MoeBuffers buffers(p, chunk, threads, scratch.data());
  Batch batch(kernels, p, launch, buffers);
  std::vector<int64_t> experts;
  for (int64_t first = 0; first < p.tokens; first += chunk) {
    const int64_t tokens = std::min(chunk, p.tokens - first);
    experts.resize(tokens * p.top_k);
    for (size_t pair = 0; pair < experts.size(); ++pair) {
      const int64_t index = p.routing.indices[first * p.top_k + pair];
      experts[pair] = p.routing.is_valid(index) ? local[index] : -1;
      if (p.routing.is_bad(index)) *launch.clamp_flag = 1;
    }
    const Sorted sorted(experts, p.experts());
    const int team = threads_for(4.0 * tokens * width, threads);
    parallel_for(tokens, team, [&](int64_t token) {
      std::memset(buffers.sums.row(token), 0, buffers.sums.row_bytes);
    });
    for (int64_t expert = 0; expert < p.experts(); ++expert) {
      const int64_t start = sorted.starts[expert], end = sorted.starts[expert + 1];
      const int64_t most =
          end > start ? ceil_div(end - start, ceil_div(end - start, kBatchRows)) : 1;
      for (int64_t at = start; at < end; at += most) {
        const int64_t count = std::min(most, end - at);
        if (count > batch.room()) batch.run(first);
        batch.add(expert, std::span(sorted.items).subspan(at, count), first);
      }
    }
    batch.run(first);
    parallel_for(tokens, team, [&](int64_t token) {
      kernels.quantize.multiply_row[Dtype::f32][p.dtype](buffers.sums.row(token), 1,
                                                         p.y.row(first + token), width);
    });
  }
}

}  // namespace genai_ops::cpu
