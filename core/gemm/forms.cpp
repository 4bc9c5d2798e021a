// The ways in which X and W are shaped and grouped.
#include "core/gemm/gemm.h"

namespace genai_ops {

Gemm::Gemm(Call& call, Tensor x, Tensor w) : call_(call), x_(std::move(x)), w_(std::move(w)) {}

Gemm Gemm::fp8(Call& call, nb::handle xq, nb::handle wq) {
  Tensor x = call.tensor(xq, "XQ", kFp8);
  return Gemm(call, std::move(x), call.tensor(wq, "WQ", kFp8));
}

Gemm Gemm::halves(Call& call, nb::handle x_object, nb::handle w) {
  Tensor x = call.tensor(x_object, "X", kHalves);
  const Dtype dtype = x.dtype();
  return Gemm(call, std::move(x), call.tensor(w, "W", {&dtype, 1}, ", as X is"));
}

std::string Gemm::w_label() const {
  if (problem.w_layout != WeightLayout::packed && !problem.w_padded) return w_.label();
  return w_.name() + (" " + to_text(Shape{group.n, group.k}));
}

void Gemm::set_sizes(int64_t m, int64_t n, int64_t k) {
  group.m = m, group.n = n, group.k = k;
  if (x_.size(-1) != k) {
    call_.fail(x_.label() + " and " + w_label() + " differ in their last size, K");
  }
  y_shape_ = x_.shape();
  y_shape_.back() = n;
}

void Gemm::split(Cut cut, int64_t count) {
  x_by_group_ = x_.dims() == 3;
  w_by_group_ = w_.dims() == 3;
  y_by_group_ = cut != Cut::rows && cut != Cut::columns;
  set_sizes(x_.size(-2), w_.size(-2), w_.size(-1));
  y_shape_ = y_by_group_ ? Shape{count, group.m, group.n} : Shape{group.m, group.n};
  split_.emplace();
  split_->cut = cut;
  split_->count = count;
}

void Gemm::read_sizes(nb::handle sizes, const char* name) {
  sizes_ = call_.tensor(sizes, name, kIndices);
  const Tensor& grouped = w_.dims() == 3 ? w_ : x_;
  if (grouped.dims() == 3) require_count(call_, *sizes_, grouped, grouped.size(0), "group");
}

Gemm& Gemm::plain() {
  call_.require_dims(w_, 2, 2, "[N, K]");
  call_.require_rows(x_);
  set_sizes(x_.rows(), w_.size(0), w_.size(1));
  return *this;
}

Gemm& Gemm::packed(int64_t n, int64_t k) {
  problem.w_padded = w_.dims() == 2;
  const Shape packed = problem.w_padded ? Shape{n, round_up(k, kPaddedDepth)}
                                        : Shape{ceil_div(n, kPackRows), ceil_div(k, kPackDepth),
                                                kPackRows, kPackDepth};
  if (n < 0 || k < 0 || w_.shape() != packed) {
    call_.fail(w_.label() + " is not the packed form of " + to_text(Shape{n, k}));
  }
  call_.require_rows(x_);
  if (!problem.w_padded) problem.w_layout = WeightLayout::packed;
  set_sizes(x_.rows(), n, k);
  return *this;
}

// ck_preshuffle leaves a weight as it is where the layout has no room for a ragged edge.
Gemm& Gemm::preshuffled() {
  plain();
  if (group.n % kShuffleSide == 0 && group.k % kShuffleDepth == 0) {
    problem.w_layout = WeightLayout::preshuffled;
  }
  return *this;
}

Gemm& Gemm::batched() {
  call_.require_dims(w_, 3, 3, "[B, N, K]");
  if (x_.dims() != 3 || x_.size(0) != w_.size(0)) {
    call_.fail_shape(x_, w_.label() + " needs [" + std::to_string(w_.size(0)) + ", M, K]");
  }
  split(Cut::none, w_.size(0));
  return *this;
}

Gemm& Gemm::padded(nb::handle valid_rows, bool zero_rest) {
  batched();
  read_sizes(valid_rows, "zero_start_index_M");
  split_->cut = Cut::padded_rows;
  split_->sizes = limited_counts(call_, *sizes_, x_, group.m);
  split_->zero_rest = zero_rest;
  return *this;
}

Gemm& Gemm::stacked(nb::handle sizes) {
  call_.require_dims(x_, 2, 2, "[sum of M, K]");
  call_.require_dims(w_, 3, 3, "[G, N, K]");
  read_sizes(sizes, "M_sizes");
  split(Cut::rows, w_.size(0));
  split_->sizes = group_sizes(call_, *sizes_, false, x_, group.m, "rows");
  split_->zero_rest = true;
  return *this;
}

Gemm& Gemm::cut_at(nb::handle offsets) {
  call_.require_dims(x_, 2, 3, "[M, K] or [G, M, K]");
  call_.require_dims(w_, 2, 3, "[N, K] or [G, N, K]");
  const bool both_3d = x_.dims() == 3 && w_.dims() == 3;
  if (both_3d != offsets.is_none()) {
    call_.fail(
        (both_3d ? "offsets must be None, since " : "offsets is None, but is needed unless ") +
        x_.label() + " and " + w_.label() + " are both 3-D");
  }
  if (both_3d) return batched();
  read_sizes(offsets, "offsets");
  const Cut cut = w_.dims() == 3 ? Cut::rows : x_.dims() == 3 ? Cut::columns : Cut::depth;
  const Tensor& shared = cut == Cut::columns ? w_ : x_;
  split(cut, sizes_->count());
  split_->cumulative = true;
  split_->sizes = group_sizes(call_, *sizes_, true, shared, shared.size(cut == Cut::depth),
                              cut == Cut::depth ? "columns" : "rows");
  return *this;
}

}  // namespace genai_ops
