// The mixed-input engine for bytes, with AVX-512 VNNI.
#pragma once

#include "cpu_ops/isa/avx512vnni/engine.h"
#include "cpu_ops/isa/common/mixed_engines.h"

namespace genai_ops::cpu {
namespace {

struct MixedVnniEngine : MixedByteEngine<Avx512, false> {
  GENAI_INLINE static U32 multiply_add(U32 x, U32 w, U32 sum) {
    return Int8Engine::multiply_add(x, w, sum);
  }
};

}  // namespace
}  // namespace genai_ops::cpu
