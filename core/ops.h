// Each family of ops adds its functions to the Python module. They are the ops' torch kernels, so
// their arguments are those of python/genai_ops/_schemas.py.
#pragma once

#include <nanobind/nanobind.h>

namespace genai_ops {

void bind_single_gemms(nanobind::module_& module);
void bind_grouped_gemms(nanobind::module_& module);
void bind_list_gemms(nanobind::module_& module);
void bind_linear(nanobind::module_& module);
void bind_row_quantizers(nanobind::module_& module);
void bind_block_quantizers(nanobind::module_& module);
void bind_whole_quantizers(nanobind::module_& module);
void bind_pointwise(nanobind::module_& module);
void bind_tbe(nanobind::module_& module);
void bind_bucketize(nanobind::module_& module);

// An argument that may be None. A missing tensor then gets our error message, not nanobind's.
inline auto required(const char* name) { return nanobind::arg(name).none(); }
inline auto optional(const char* name) { return nanobind::arg(name) = nanobind::none(); }
inline auto fast_accum() { return nanobind::arg("use_fast_accum") = true; }

#define GENAI_OPS_Q4 required("XQ"), required("WQ"), required("x_scale"), required("w_scale")

}  // namespace genai_ops
