// Finds a back end's library, and opens it on a device.
#include "c_api/context.h"

#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <map>

#include "c_api/c_caller.h"

namespace genai_ops::c_api {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void unavailable(const std::string& backend, const std::string& reason) {
  throw Error(Error::Kind::library, "the " + backend + " back end is unavailable: " + reason);
}

// Found as the library loads, since its path may be relative to a folder that the program leaves.
const fs::path kOwnFolder = [] {
  Dl_info self;
  std::error_code ignored;
  dladdr(&kOwnFolder, &self);
  return fs::canonical(self.dli_fname, ignored).parent_path();
}();

// By back end. "ck" has a library for each architecture.
std::multimap<std::string, fs::path> installed_libraries(const fs::path& folder) {
  std::multimap<std::string, fs::path> found;
  for (const auto& entry : fs::directory_iterator(folder)) {
    const fs::path& path = entry.path();
    std::string name = path.stem();
    if (path.extension() != ".so" || !name.starts_with("lib")) continue;
    std::ranges::replace(name, '_', '-');
    const size_t end = name.find("-ops");
    if (name != "libgenai-ops") found.emplace(name.substr(0, end).substr(std::strlen("lib")), path);
  }
  return found;
}

// The CK libraries name no HIP runtime, and must find the one that owns the caller's streams.
void share_the_hip_runtime() {
  const char* path = "libamdhip64.so";
  const auto note = [](dl_phdr_info* loaded, size_t, void* to) {
    if (!std::strstr(loaded->dlpi_name, "/libamdhip64")) return 0;
    return *static_cast<const char**>(to) = loaded->dlpi_name, 1;
  };
  dl_iterate_phdr(note, &path);
  if (!dlopen(path, RTLD_NOW | RTLD_GLOBAL)) unavailable("ck", dlerror());
}

void open_library(genai_ops_context& context, const std::string& name, const fs::path& path) {
  const char* const limit = name == "cpu" ? std::getenv("GENAI_OPS_ISA") : nullptr;
  try {
    context.backend = open_backend(path, limit ? limit : "", false);
  } catch (const Error& error) {
    unavailable(name,
                (limit ? "with GENAI_OPS_ISA=" + std::string(limit) + ", " : "") + error.what());
  }
  if (!context.is_gpu()) return require_range("options.device", context.device, 0, 0);
  Launch launch{context.backend.target, 1};
  launch.device = context.device;
  const DeviceQuery query{&context.gpu};
  if (const char* error = context.backend.describe_device(&launch, &query)) {
    unavailable(name, "for device " + std::to_string(context.device) + ", " + error);
  }
}

void open(genai_ops_context& context, const std::string& name) {
  const fs::path below = kOwnFolder / "genai_ops";
  const auto libraries = installed_libraries(fs::is_directory(below) ? below : kOwnFolder);
  const auto [first, end] = libraries.equal_range(name);
  if (first == end) {
    std::string names;
    for (auto each = libraries.begin(); each != libraries.end();
         each = libraries.upper_bound(each->first)) {
      names += (names.empty() ? "" : ", ") + each->first;
    }
    throw Error(Error::Kind::library,
                "options.backend is '" + name + "', but this installation has only " + names);
  }
  if (name != "ck") return open_library(context, name, first->second);
  share_the_hip_runtime();
  for (auto each = first; each != end; ++each) {
    open_library(context, name, each->second);
    if (std::string_view(context.gpu.architecture) == context.backend.target_name) return;
  }
  unavailable(name, "it has no kernels for the GPU, a " + std::string(context.gpu.architecture));
}

void print_warning(void*, const char* message) { std::fprintf(stderr, "warning: %s\n", message); }

}  // namespace
}  // namespace genai_ops::c_api

using namespace genai_ops;
using namespace genai_ops::c_api;

genai_ops_status genai_ops_create_context(const genai_ops_context_options* given,
                                          genai_ops_context** result) {
  return status_of(__func__, [&] {
    required(result, "context") = nullptr;
    const auto options = given ? copy_of(given, "options") : genai_ops_context_options{};
    require_range("options.device", options.device, 0, INT32_MAX);
    auto context = std::make_unique<genai_ops_context>();
    context->device = options.device, context->user_data = options.user_data;
    context->warn = options.warn ? options.warn : print_warning;
    c_api::open(*context, options.backend ? options.backend : "cpu");
    if (!context->backend.threaded) {
      context->warn(context->user_data,
                    "genai_ops was built without OpenMP, so its CPU kernels use one thread");
    }
    *result = context.release();
  });
}

void genai_ops_destroy_context(genai_ops_context* context) { delete context; }

const char* genai_ops_context_target(const genai_ops_context* context) {
  return !context ? "" : context->is_gpu() ? context->gpu.architecture : context->backend.variant;
}

int32_t genai_ops_context_fp8(const genai_ops_context* context) {
  return context ? number_of(context->backend.fp8) : 0;
}

genai_ops_status genai_ops_counts_were_clamped(const genai_ops_context* context,
                                               const genai_ops_launch* launch,
                                               int32_t* were_clamped) {
  return run(__func__, context, launch, [&](CCaller& caller, Call&) {
    const Route& route = caller.route();
    if (!route.can_wait && !caller.only_measures())
      refuse("launch.is_capturing is set, but this waits");
    required(were_clamped, "were_clamped") = route.can_wait && take_clamp_flag(caller, route);
  });
}
