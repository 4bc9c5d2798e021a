// The ops of a decoder block that `accelerate` has fused.
#include "core/decoder.h"
#include "core/moe/projection.h"
#include "core/ops.h"

namespace genai_ops {
namespace {

// Reads the arguments that both ops have. python/genai_ops/ops/decoder.py describes them.
class DecoderBlock {
 public:
  DecoderBlock(Call& call, Handle hidden, const List& parts, const List& sizes, const List& forms)
      : call_(call),
        x_(call.tensor(hidden, "hidden_states", kFloats)),
        dtype_(x_.dtype()),
        parts_(parts),
        sizes_(sizes),
        forms_(forms) {
    if (!call.backend().block_output) call.fail("only the cpu back end runs a fused block");
    call.require_rows(x_);
  }

  Tensor& x() { return x_; }
  Tensor floats(Handle values, const char* name) const {
    return call_.tensor(values, name, {&dtype_, 1});
  }

  void require_weights(size_t count) const {
    if (parts_.size() != count * kProjectionParts || sizes_.size() != 3 * count ||
        forms_.size() != 2 * count) {
      call_.fail("parts, sizes and forms must list " + std::to_string(count) + " weights");
    }
  }

  // The next in the lists, which must take `k` features, and give `n` unless that is negative.
  Projection weight(const char* name, int64_t k, int64_t n = -1) {
    const auto first = parts_.begin() + taken_ * kProjectionParts;
    const List parts(first, first + kProjectionParts);
    ProjectionArguments given{name, parts, 0, 0, {}, {}, false, false};
    Caller& caller = call_.caller();
    int64_t in_int8;
    const Handle *const sizes = &sizes_[3 * taken_], *const forms = &forms_[2 * taken_];
    ++taken_;
    if (!caller.read(sizes[0], given.n) || !caller.read(sizes[1], given.k) ||
        !caller.read(sizes[2], in_int8) || !caller.read(forms[0], given.recipe) ||
        !caller.read(forms[1], given.layout)) {
      call_.fail("sizes must hold integers, and forms names");
    }
    given.in_int8 = in_int8;
    if (const Shape wanted{n < 0 ? given.n : n, k}; given.k != k || given.n != wanted[0]) {
      call_.fail(name + (" is " + to_text(Shape{given.n, given.k})) + ", but must be " +
                 to_text(wanted));
    }
    Projection projection = read_projection(call_, given, nullptr);
    projection.problem.epilogue.y_dtype = dtype_;
    return projection;
  }

  RmsNorm norm(Handle weight, const char* name, double epsilon, int64_t width) const {
    if (!weight) return {};
    Tensor values = floats(weight, name);
    if (values.dims() != 1 || values.size(0) != width) {
      call_.fail_shape(values, "must be " + to_text(Shape{width}));
    }
    return {values.flat(), float(epsilon)};
  }

 private:
  Call& call_;
  Tensor x_;
  const Dtype dtype_;
  const List &parts_, &sizes_, &forms_;
  size_t taken_ = 0;
};

Results attention_inputs(Call& call, Handle hidden, Handle norm, double epsilon, List parts,
                         List sizes, List forms, int64_t head_size, Handle q_norm, Handle k_norm,
                         double head_epsilon, Handle cos, Handle sin) {
  DecoderBlock block(call, hidden, parts, sizes, forms);
  Tensor& x = block.x();
  call.require_dims(x, 3, 3, "[batch, length, K]");
  call.require_positive(head_size, "head_size");
  if (head_size % 2) call.fail("head_size is " + std::to_string(head_size) + ", but must be even");
  block.require_weights(3);
  AttentionInputsProblem p{};
  p.batch = x.size(0), p.length = x.size(1), p.head_size = head_size, p.dtype = x.dtype();
  p.norm = block.norm(norm, "norm", epsilon, x.size(2));
  p.head_norms[0] = block.norm(q_norm, "q_norm", head_epsilon, head_size);
  p.head_norms[1] = block.norm(k_norm, "k_norm", head_epsilon, head_size);
  Tensor cosines = block.floats(cos, "cos"), sines = block.floats(sin, "sin");
  const Shape each{p.batch, p.length, head_size}, shared{1, p.length, head_size};
  if (cosines.shape() != shared && cosines.shape() != each) {
    call.fail_shape(cosines, "must be " + to_text(each) + " or " + to_text(shared));
  }
  if (sines.shape() != cosines.shape()) call.fail_shape(sines, "must match " + cosines.label());
  p.x = x.matrix(), p.cos = cosines.matrix(), p.sin = sines.matrix(), p.angle_rows = cosines.rows();
  List results;
  for (const char* name : {"q_proj", "k_proj", "v_proj"}) {
    const size_t i = results.size();
    const int64_t n = (p.projections[i] = block.weight(name, x.size(2))).weights.n;
    if (n % head_size) {
      call.fail(name + (" has " + std::to_string(n)) + " rows, which are no whole heads of " +
                std::to_string(head_size));
    }
    const Tensor y = x.new_empty({p.batch, n / head_size, p.length, head_size}, p.dtype, name);
    p.y[i] = y.data();
    results.push_back(y.handle());
  }
  call.launch(&Backend::attention_inputs, p);
  return {Results::Form::tuple, std::move(results)};
}

Tensor block_output(Call& call, Handle hidden, Handle attended, Handle norm, double epsilon,
                    List parts, List sizes, List forms, std::string_view activation) {
  DecoderBlock block(call, hidden, parts, sizes, forms);
  Tensor& x = block.x();
  BlockOutputProblem p{};
  p.rows = x.rows(), p.width = x.size(-1), p.dtype = x.dtype();
  p.has_output = bool(attended), p.has_mlp = bool(norm);
  block.require_weights(p.has_output + 3 * p.has_mlp);
  if (attended) {
    Tensor heads = block.floats(attended, "attended");
    const Shape& shape = heads.shape();
    if (heads.dims() < x.dims() ||
        !std::equal(x.shape().begin(), x.shape().end() - 1, shape.begin())) {
      call.fail_shape(heads, "must start as " + x.label() + " does");
    }
    const int64_t k = heads.product(x.dims() - 1, heads.dims());
    p.attended = {heads.flat(), k * size_of(p.dtype)};
    p.output = block.weight("o_proj", k, p.width);
  }
  if (norm) {
    p.norm = block.norm(norm, "norm", epsilon, p.width);
    p.activation = activation_named(call, activation, 1, std::nullopt);
    if (p.activation.kind == ActivationKind::swiglu) call.fail("activation must not be 'swiglu'");
    const int64_t inner = (p.gate_and_up[0] = block.weight("gate_proj", p.width)).weights.n;
    p.gate_and_up[1] = block.weight("up_proj", p.width, inner);
    p.down = block.weight("down_proj", inner, p.width);
  }
  Tensor y = x.new_empty(x.shape(), p.dtype, "output");
  p.residual = x.matrix(), p.y = y.matrix();
  call.launch(&Backend::block_output, p);
  return y;
}

}  // namespace

Ops decoder_ops() {
  return {{"_attention_inputs", attention_inputs}, {"_block_output", block_output}};
}

}  // namespace genai_ops
