// Each family of ops adds its functions to the Python module. They are the ops' torch kernels, so
// their arguments are those of python/genai_ops/_schemas.py.
#pragma once

#include <nanobind/nanobind.h>

namespace genai_ops {

void bind_gemm(nanobind::module_& module);
void bind_quantize(nanobind::module_& module);

// An argument that may be None. A missing tensor then gets our error message, not nanobind's.
inline auto required(const char* name) { return nanobind::arg(name).none(); }
inline auto optional(const char* name) { return nanobind::arg(name) = nanobind::none(); }

}  // namespace genai_ops
