#include "c_api/c_caller.h"

#include <algorithm>

#include "core/memory.h"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace genai_ops::c_api {
namespace {

static_assert(GENAI_OPS_MAX_DIMS <= kCopyDims);
constexpr int64_t kMostThreads = 1024;
constexpr uintptr_t kKernelAlignment = 16;  // That kernels assume of a new tensor.

int32_t thread_count(int64_t asked) {
  require_range("launch.threads", asked, 0, kMostThreads);
#ifdef _OPENMP
  if (!asked) return omp_get_max_threads();
#endif
  return std::max<int64_t>(asked, 1);
}

void check(const char* error) {
  if (error) throw Error(Error::Kind::runtime, error);
}

CopyProblem::Array array_of(const Tensor& t) {
  CopyProblem::Array array{t.data(), t.dtype(), {}};
  for (int64_t dim = 0; dim < t.dims(); ++dim) {
    array.stride_bytes[kCopyDims - t.dims() + dim] = t.stride_bytes(dim);
  }
  return array;
}

Route route_of(const genai_ops_context& context, const genai_ops_launch& launch,
               Explainer* explainer) {
  const OpenBackend& backend = context.backend;
  Route route{&backend, backend.fp8, {backend.target, thread_count(launch.threads)}};
  route.launch.device = context.device, route.launch.stream = launch.stream;
  route.can_wait = !launch.is_capturing && !explainer;
  route.debug = launch.debug && route.can_wait;
  if (explainer) {
    *explainer = {[](void*, const Step&) {}, nullptr, context.gpu.architecture, context.gpu.units};
    route.launch.explainer = explainer;
  }
  return route;
}

}  // namespace

CCaller::CCaller(const genai_ops_context& context, const genai_ops_launch& launch,
                 bool only_measures)
    : context_(context),
      route_(route_of(context, launch, only_measures ? &explainer_ : nullptr)),
      workspace_(arena(launch.workspace, launch.workspace_bytes)) {}

Arena CCaller::arena(void* buffer, size_t bytes) const {
  if (only_measures()) return {Arena::Source::nowhere, nullptr, 0};
  return {buffer || context_.is_gpu() ? Arena::Source::buffer : Arena::Source::heap, buffer, bytes};
}

Handle CCaller::argument(const genai_ops_tensor* given, const char* name) {
  // Aligned as an allocator's memory is, and apart from every other tensor.
  uint8_t* const stand_in = reinterpret_cast<uint8_t*>(only_measures() * (++stand_ins_ << 48));
  const View& view = arguments_.emplace_front(View::of(given, name, stand_in));
  if (workspace_.overlaps(view.data, view.extent_bytes())) {
    refuse(name + std::string(" overlaps launch.workspace"));
  }
  return view.handle();
}

void CCaller::require_apart(const Arena& arena, const char* name) const {
  if (arena.overlaps(workspace_)) refuse(name + std::string(" overlaps launch.workspace"));
  for (const View& view : arguments_) {
    if (arena.overlaps(view.data, view.extent_bytes()))
      refuse(view.name + (" overlaps " + std::string(name)));
  }
}

void CCaller::require_apart(const Tensor& written) const {
  const std::string name = written.name();
  if (written.overlaps_itself()) refuse(name + " is written, but its elements share memory");
  const View& own = *static_cast<const View*>(written.handle().object);
  const Arena memory(Arena::Source::buffer, own.data, own.extent_bytes());
  for (const View& view : arguments_) {
    if (&view != &own && memory.overlaps(view.data, view.extent_bytes())) {
      refuse(name + " is written, but overlaps " + view.name);
    }
  }
}

void CCaller::give_results(std::vector<Tensor> results) {
  for (const Tensor& result : results) require_apart(result);
  std::ranges::reverse(results_ = std::move(results));
}

void CCaller::finish() {
  for (const auto& [result, written] : to_finish_) {
    copy(result, tensor(View::contiguous("", result.dtype(), written.data(), result.shape())));
  }
  const DownloadProblem wait{nullptr, nullptr, 0};
  if (route_.debug && context_.is_gpu()) check(context_.backend.download(&route_.launch, &wait));
}

Tensor CCaller::tensor(Handle handle, const char*) {
  const View& view = *static_cast<const View*>(handle.object);
  // The core reads a CPU's counts, which a call that is only measured may not have.
  const bool is_cpu = !context_.is_gpu() && !only_measures();
  return {*this, handle, view.name, view.dtype, is_cpu, view.data, view.shape, view.strides};
}

Tensor CCaller::scratch(const Shape& shape, Dtype dtype, const char* name) {
  return tensor(
      View::contiguous(name, dtype, workspace_.take(bytes_in(name, shape, dtype)), shape));
}

Tensor CCaller::new_empty(const Tensor&, const Shape& shape, Dtype dtype, const char* name) {
  if (results_.empty()) return scratch(shape, dtype, name);
  const Tensor result = std::move(results_.back());
  results_.pop_back();
  // The sizes before the last may be split or joined, and a last size of 1 may be left out.
  const bool fits = bytes_of(result.dtype(), result.count()) == bytes_in(name, shape, dtype) &&
                    (shape.back() == 1 || (result.dims() && result.size(-1) == shape.back()));
  if (!fits) {
    refuse(result.name() + (" has shape " + to_text(result.shape())) + ", but must be " +
           to_text(shape));
  }
  if (result.is_contiguous() &&
      reinterpret_cast<uintptr_t>(result.data()) % kKernelAlignment == 0) {
    return tensor(View::contiguous(result.name(), dtype, result.data(), shape));
  }
  return to_finish_.emplace_back(result, scratch(shape, dtype, name)).second;
}

void CCaller::copy(const Tensor& to, const Tensor& from) {
  if (!to.count()) return;
  CopyProblem problem{{1, 1, 1, 1}, array_of(from), array_of(to)};
  std::ranges::copy_backward(to.shape(), std::end(problem.shape));
  check(context_.backend.copy(&route_.launch, &problem));
}

Tensor CCaller::converted(const Tensor& t, Dtype dtype) {
  const Tensor result = scratch(t.shape(), dtype, t.name());
  return copy(result, t), result;
}

Tensor CCaller::reshaped(const Tensor& t, const Shape& shape) {
  return tensor(View::contiguous(t.name(), t.dtype(), Tensor(t).flat(), shape));
}

Tensor CCaller::on_host(const Tensor& t) {
  const int64_t bytes = bytes_of(t.dtype(), t.count());
  const DownloadProblem problem{Tensor(t).flat(), on_host_.take(bytes), bytes};
  if (bytes) check(context_.backend.download(&route_.launch, &problem));
  return tensor(View::contiguous(t.name(), t.dtype(), problem.to, t.shape()));
}

void CCaller::warn(const std::string& message) {
  if (!only_measures()) context_.warn(context_.user_data, message.c_str());
}

std::string CCaller::dtype_name(Dtype dtype) {
  std::string name = name_of(dtype);
  for (char& each : name) each -= each >= 'a' ? 'a' - 'A' : 0;
  return "GENAI_OPS_" + name;
}

genai_ops_status run(const char* function, const genai_ops_context* context,
                     const genai_ops_launch* given,
                     const std::function<void(CCaller&, Call&)>& body) {
  return status_of(function, [&] {
    const genai_ops_launch launch = given ? copy_of(given, "launch") : genai_ops_launch{};
    const auto attempt = [&](bool only_measures) {
      CCaller caller(required(context, "context"), launch, only_measures);
      Call call(caller, function);
      body(caller, call);
      caller.finish();
      return caller.workspace().bytes_needed();
    };
    if (launch.workspace_needed) return void(*launch.workspace_needed = attempt(true));
    try {
      attempt(false);
    } catch (const Arena::Exhausted&) {
      throw BufferTooSmall("launch.workspace", launch.workspace, launch.workspace_bytes,
                           attempt(true));
    }
  });
}

}  // namespace genai_ops::c_api
