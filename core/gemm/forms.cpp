// The ways in which X and W are shaped and grouped.
#include "core/gemm/gemm.h"

namespace genai_ops {

Gemm::Gemm(Call& call, Tensor x, Tensor w) : call_(call), x_(std::move(x)), w_(std::move(w)) {}

Gemm Gemm::fp8(Call& call, Handle xq, Handle wq) {
  Tensor x = call.tensor(xq, "XQ", kFp8);
  return Gemm(call, std::move(x), call.tensor(wq, "WQ", kFp8));
}

Gemm Gemm::halves(Call& call, Handle x_object, Handle w) {
  Tensor x = call.tensor(x_object, "X", kHalves);
  const Dtype dtype = x.dtype();
  return Gemm(call, std::move(x), call.tensor(w, "W", {&dtype, 1}, ", as X is"));
}

std::string Gemm::w_label() const {
  if (problem.w_layout == kPlain || w_by_group_) return w_.label();
  return w_.name() + (" " + to_text(Shape{group.n, group.k}));
}

void Gemm::set_sizes(int64_t m, int64_t n, int64_t k) {
  group.m = m, group.n = n, group.k = k;
  if (x_depth() != k) {
    const bool has_pairs = bit_width(w_element_) == 4 && problem.w_layout == kPlain;
    call_.fail(x_.label() + " and " + w_label() + " differ in their last size, K" +
               (has_pairs ? ", where a byte of 4-bit codes counts as two" : ""));
  }
  y_shape_ = x_.shape();
  y_shape_.back() = n;
}

void Gemm::set_grouping(GroupAxis axis, int64_t count) {
  x_by_group_ = x_.dims() == 3;
  w_by_group_ = w_.dims() == 3;
  y_by_group_ = axis != GroupAxis::m && axis != GroupAxis::n;
  set_sizes(x_.size(-2), w_.size(-2), w_depth());
  y_shape_ = y_by_group_ ? Shape{count, group.m, group.n} : Shape{group.m, group.n};
  grouping_.emplace();
  grouping_->axis = axis;
  grouping_->count = count;
}

void Gemm::read_sizes(Handle sizes, const char* name) {
  sizes_ = call_.tensor(sizes, name, kIndices);
  const Tensor& grouped = w_.dims() == 3 ? w_ : x_;
  if (grouped.dims() == 3) require_count(call_, *sizes_, grouped, grouped.size(0), "group");
}

Gemm& Gemm::plain() {
  call_.require_dims(w_, 2, 2, "[N, K]");
  call_.require_rows(x_);
  set_sizes(x_.rows(), w_.size(0), w_depth());
  return *this;
}

Gemm& Gemm::packed(const WeightLayout& layout, int64_t n, int64_t k) {
  call_.require_rows(x_);
  problem.w_layout = layout;
  set_sizes(x_.rows(), n, k);
  return *this;
}

Gemm& Gemm::preshuffled() { return plain().preshuffled_weight(); }

Gemm& Gemm::strided_weight() {
  w_.matrix(w_by_group_);
  return *this;
}

// ck_preshuffle leaves a weight as it is where the layout has no room for a ragged edge.
Gemm& Gemm::preshuffled_weight() {
  if (group.n % kShuffleSide == 0 && group.k % kShuffleDepth == 0) {
    problem.w_layout = kPreshuffled;
  }
  return *this;
}

Gemm& Gemm::batched() {
  call_.require_dims(w_, 3, 3, "[B, N, K]");
  if (x_.dims() != 3 || x_.size(0) != w_.size(0)) {
    call_.fail_shape(x_, w_.label() + " needs [" + std::to_string(w_.size(0)) + ", M, K]");
  }
  set_grouping(GroupAxis::none, w_.size(0));
  return *this;
}

Gemm& Gemm::padded(Handle valid_rows, bool zero_rest) {
  batched();
  read_sizes(valid_rows, "zero_start_index_M");
  grouping_->axis = GroupAxis::padded_m;
  grouping_->sizes = limited_counts(call_, *sizes_, x_, group.m);
  grouping_->zero_rest = zero_rest;
  return *this;
}

Gemm& Gemm::stacked(Handle sizes) {
  call_.require_dims(x_, 2, 2, "[sum of M, K]");
  call_.require_dims(w_, 3, 3, "[G, N, K]");
  read_sizes(sizes, "M_sizes");
  set_grouping(GroupAxis::m, w_.size(0));
  grouping_->sizes = group_sizes(call_, *sizes_, false, x_, group.m, "rows");
  grouping_->zero_rest = true;
  return *this;
}

Gemm& Gemm::stacked_along_k(Handle sizes) {
  call_.require_dims(x_, 2, 2, "[sum of M, N]");
  if (w_.dims() != 2 || w_.size(0) != x_.size(0)) {
    call_.fail_shape(w_, x_.label() + " needs [" + std::to_string(x_.size(0)) + ", K]");
  }
  read_sizes(sizes, "M_sizes");
  const Counts counts = group_sizes(call_, *sizes_, false, x_, x_.size(0), "rows");
  x_ = call_.caller().transposed(x_, "X.T"), w_ = call_.caller().transposed(w_, "W.T");
  set_grouping(GroupAxis::k, sizes_->count());
  grouping_->sizes = counts;
  return strided_weight();
}

Gemm& Gemm::grouped_at(Handle offsets) {
  call_.require_dims(x_, 2, 3, "[M, K] or [G, M, K]");
  call_.require_dims(w_, 2, 3, "[N, K] or [G, N, K]");
  const bool both_3d = x_.dims() == 3 && w_.dims() == 3;
  if (both_3d == bool(offsets)) {
    call_.fail(
        (both_3d ? "offsets must be None, since " : "offsets is None, but is needed unless ") +
        x_.label() + " and " + w_.label() + " are both 3-D");
  }
  if (both_3d) return batched();
  read_sizes(offsets, "offsets");
  const GroupAxis axis = w_.dims() == 3   ? GroupAxis::m
                         : x_.dims() == 3 ? GroupAxis::n
                                          : GroupAxis::k;
  const Tensor& shared = axis == GroupAxis::n ? w_ : x_;
  set_grouping(axis, sizes_->count());
  grouping_->cumulative = true;
  grouping_->sizes =
      group_sizes(call_, *sizes_, true, shared, axis == GroupAxis::k ? group.k : shared.size(0),
                  axis == GroupAxis::k ? "columns" : "rows");
  return *this;
}

}  // namespace genai_ops
