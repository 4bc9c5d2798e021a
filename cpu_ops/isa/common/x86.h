// The x86 intrinsics: the compiler's, or portable versions that run on any CPU.
#pragma once

#ifdef GENAI_OPS_EMULATE
#include "cpu_ops/isa/emulation/amx.h"
#include "cpu_ops/isa/emulation/avx.h"
#else
#include <immintrin.h>
#endif
