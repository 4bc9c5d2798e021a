#include "core/arguments.h"

namespace genai_ops {
namespace {

// "M_sizes[2] is 7"
std::string item(const Tensor& tensor, const Counts& counts, int64_t index) {
  return tensor.name() + (tensor.dims() ? "[" + std::to_string(index) + "]" : "") + " is " +
         std::to_string(counts[index]);
}

}  // namespace

void require_count(const Call& call, const Tensor& values, const Tensor& scaled, int64_t count,
                   const char* needs) {
  if (values.count() == count) return;
  call.fail(values.name() + (" has " + std::to_string(values.count())) +
            (values.count() == 1 ? " value, but " : " values, but ") + scaled.label() +
            " needs one per " + needs + " (" + std::to_string(count) + ")");
}

void require_writable(const Call& call, const Tensor& output) {
  const std::string name = output.name();
  if (output.overlaps_itself()) {
    call.fail(name + " has elements that share memory, as an expanded tensor does");
  }
  if (call.caller().needs_gradient(output)) {
    call.fail(name + " requires a gradient, which writing to it would make wrong");
  }
}

Scales row_scales(const Call& call, Tensor& scale, const Tensor& scaled) {
  require_count(call, scale, scaled, scaled.rows(), "row");
  return {scale.flat(), sizeof(float), 0};
}

Scales block_scales(const Call& call, Tensor& scale, const Tensor& scaled, int64_t block_rows,
                    int64_t block_depth, bool k_first) {
  const int64_t down = ceil_div(scaled.rows(), block_rows);
  const int64_t along = ceil_div(scaled.size(-1), block_depth);
  const Shape wanted = k_first ? Shape{along, down} : Shape{down, along};
  if (scale.shape() == Shape{down * along}) scale = scale.reshaped(wanted);
  if (scale.shape() != wanted) {
    const bool transposed = scale.shape() == Shape{wanted[1], wanted[0]};
    call.fail_shape(scale, scaled.label() + " in blocks of " +
                               to_text(Shape{block_rows, block_depth}) + " needs " +
                               to_text(wanted) +
                               (!transposed ? ""
                                : k_first   ? ", from k_major=False"
                                            : ", from k_major=True"));
  }
  if (scale.count() == 0) return {};
  return {scale.data(), scale.stride_bytes(k_first), scale.stride_bytes(!k_first)};
}

Counts limited_counts(Call& call, Tensor& counts, const Tensor& limiting, int64_t most) {
  const Counts view{counts.flat(), counts.dtype()};
  call.check_counts(counts, [&call, limiting, most](const Tensor& on_host) {
    const Counts values{on_host.data(), on_host.dtype()};
    for (int64_t i = 0; i < on_host.count(); ++i) {
      if (values[i] >= 0 && values[i] <= most) continue;
      call.fail(item(on_host, values, i) + ", but " + limiting.label() + " allows 0 to " +
                std::to_string(most));
    }
  });
  return view;
}

Counts group_sizes(Call& call, Tensor& sizes, bool cumulative, const Tensor& whole, int64_t total,
                   const char* unit) {
  call.require_dims(sizes, 1, 1, "[G]");
  const Counts view{sizes.flat(), sizes.dtype()};
  call.check_counts(sizes, [=, &call](const Tensor& on_host) {
    const Counts values{on_host.data(), on_host.dtype()};
    for (int64_t i = 0, start = 0; i < on_host.count(); ++i) {
      const int64_t value = values[i], origin = cumulative ? 0 : start;
      if (value < 0) call.fail(item(on_host, values, i) + ", but must not be negative");
      if (cumulative && value < start) {
        call.fail(item(on_host, values, i) + " and " + item(on_host, values, i - 1) +
                  ", but the ends of groups must not decrease");
      }
      if (value > total - origin) {
        call.fail(item(on_host, values, i) + ", but " + whole.label() + " has only " +
                  std::to_string(total - origin) + " " + unit +
                  (origin ? " left after the groups before it" : ""));
      }
      start = origin + value;
    }
  });
  return view;
}

}  // namespace genai_ops
