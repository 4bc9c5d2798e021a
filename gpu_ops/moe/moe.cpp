#include "gpu_ops/moe/moe.h"

#include <stdexcept>
#include <string_view>

#include "gpu_ops/mixed/kernels.h"
#include "gpu_ops/moe/rows.h"

namespace genai_ops::gpu {
namespace {

constexpr int64_t kWorkspaceBytes = int64_t{2} << 30, kFewestTokens = 16;
constexpr int64_t kMostPairs = 1 << 20, kLongest = 1 << 22;

int64_t row_bytes(int64_t elements) { return 2 * round_up(elements, kMoeRowUnit); }

// The workspace of one chunk, and the GEMMs on it.
class Layer {
 public:
  Layer(const Queue& queue, const MoeProblem& p) : queue_(queue), p_(p) {
    if (std::max({p.inner(), p.first[0].weights.k, width()}) > kLongest) {
      throw std::length_error("a weight has a side over 2^22, which is the limit on a GPU");
    }
    int64_t bytes = row_bytes(p.first_width()) + row_bytes(p.inner()) + row_bytes(width());
    for (int i = 0; i < p.first_count; ++i) bytes += row_bytes(p.first[i].weights.k);
    const int64_t fitting =
        std::min(kWorkspaceBytes / bytes, kMostPairs) / std::max<int64_t>(p.top_k, 1);
    const bool is_chosen = std::string_view(queue.choice()) == kMoeChunks;
    const int64_t most = is_chosen ? kFewestTokens : std::max(fitting, kFewestTokens);
    chunk_ = ceil_div(p.tokens, ceil_div(p.tokens, most)), rows_ = chunk_ * p.top_k;
    if (rows_ > 1 << 30) throw std::length_error("top_k is over 2^26, which is the limit on a GPU");

    places_ = {queue.allocate_array<int32_t>(2 * rows_), nullptr,
               queue.allocate_array<Span>(p.experts())};
    places_.experts = places_.rows + rows_;
    if (p.first_count) add_stage({p.first, size_t(p.first_count)}, p.first_width());
    add_stage({&p.down, 1}, width());
  }

  void run(PlanOnTiles plan_on_tiles) {
    const std::unique_ptr<ExpertGemms> gemms = plan(plan_on_tiles);
    for (int64_t first = 0; first < p_.tokens; first += chunk_) {
      const int32_t tokens = std::min(chunk_, p_.tokens - first), top_k = p_.top_k;
      Routing routing = p_.routing;
      GroupedGemm::advance(routing.indices.data, bytes_of(routing.indices.dtype, first * top_k));
      GroupedGemm::advance(routing.weights, bytes_of(routing.weight_dtype, first * top_k));
      gemms->sort({routing, tokens * top_k, p_.experts(), places_, queue_.clamp_flag()});
      Matrix source{p_.x.row(first), p_.x.row_bytes};
      for (size_t stage = 0; stage < stages_.size(); ++stage) {
        PrepareWork work = prepared_[stage];
        work.routing = routing, work.pairs = tokens * top_k, work.source = source;
        prepare_rows(queue_, work);
        gemms->multiply(stage);
        source = stages_[stage].parts[0].whole.y;
      }
      sum_results(queue_, {routing,
                           places_.rows,
                           tokens,
                           top_k,
                           width(),
                           source,
                           {p_.y.row(first), p_.y.row_bytes},
                           p_.dtype});
    }
  }

 private:
  int64_t width() const { return p_.down.weights.n; }
  Matrix allocate_rows(int64_t elements) const {
    return {queue_.allocate(rows_ * row_bytes(elements)), row_bytes(elements)};
  }

  void add_stage(std::span<const Projection> projections, int64_t results) {
    const int32_t k = projections[0].weights.k;
    PrepareWork work{.routing = {},
                     .places = places_,
                     .pairs = 0,
                     .top_k = int32_t(p_.top_k),
                     .k = k,
                     .source = {},
                     .dtype = p_.dtype,
                     .activates = !stages_.empty(),
                     .is_gated = p_.is_gated,
                     .activation = p_.activation,
                     .outputs = {},
                     .output_count = 0};
    Stage stage{projections[0].problem, {}};
    stage.problem.grouping = &projections[0].grouping;
    stage.problem.mixed = projections[0].is_mixed ? &projections[0].inputs : nullptr;
    Matrix y = allocate_rows(results);
    for (const Projection& each : projections) {
      const ScaleBlocks& blocks = each.problem.blocks;
      if (!work.output_count || each.prologue != work.outputs[0].prologue) {
        const int64_t scale_bytes = rows_ * blocks.along(k) * kScaleBytes;
        work.outputs[work.output_count++] = {
            each.prologue,
            each.prologue.dtype,
            int32_t(blocks.depth),
            each.inputs.x_in_int8 ? int32_t(int8_block_of(each.inputs.w)) : 0,
            allocate_rows(k),
            each.prologue.quantizes() ? queue_.allocate(scale_bytes) : nullptr};
      }
      const PreparedRows& x = work.outputs[work.output_count - 1];
      stage.parts.push_back(each.gemm(x.rows, x.scales, y, rows_));
      y.data += 2 * each.weights.n;
    }
    prepared_.push_back(work), stages_.push_back(std::move(stage));
  }

  std::unique_ptr<ExpertGemms> plan(PlanOnTiles plan_on_tiles) {
    const std::string_view choice = queue_.choice();
    // With a mask, the pairs are shared among all the experts that an index may name.
    const bool has_many_rows = rows_ > kBandRows * p_.routing.index_count;
    const bool is_a_tile = !choice.empty() && !choice.starts_with("moe_");
    const bool is_own = choice == kMoeShort || choice == kMoeTall;
    const auto is_for_tiles = [](const Stage& stage) {
      const GemmGroup& whole = stage.parts[0].whole;
      return !stage.problem.mixed && whole.m && whole.n && whole.k && stage.parts[0].grouping.count;
    };
    if ((has_many_rows || is_a_tile) && !is_own && std::ranges::all_of(stages_, is_for_tiles)) {
      if (auto gemms = plan_on_tiles(queue_, stages_)) return gemms;
    }
    for (PrepareWork& work : prepared_)
      work.outputs[0].stored = work.outputs[1].stored = Dtype::bf16;
    return plan_own_gemms(queue_, stages_, is_own ? choice == kMoeTall : has_many_rows);
  }

  const Queue& queue_;
  const MoeProblem& p_;
  int64_t chunk_, rows_;  // The tokens of a chunk, and its pairs.
  PairPlaces places_;
  std::vector<Stage> stages_;
  std::vector<PrepareWork> prepared_;  // For each stage.
};

}  // namespace

void moe(const Queue& queue, const MoeProblem& problem, PlanOnTiles plan_on_tiles) {
  if (problem.tokens && problem.down.weights.n) Layer(queue, problem).run(plan_on_tiles);
}

}  // namespace genai_ops::gpu
