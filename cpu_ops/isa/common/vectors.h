// Vector types and shuffles, on the vector extensions of GCC and Clang.
//
// Everything under common/ is compiled once for each instruction set, with that set's flags. It
// must have internal linkage, or the linker could hand an AVX-512 copy to a CPU without AVX-512.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

// Emulated intrinsics are long, and unrolling kernels around them takes minutes to compile.
#ifdef GENAI_OPS_EMULATE
#define GENAI_INLINE inline
#define GENAI_UNROLL
#else
#define GENAI_INLINE [[gnu::always_inline]] inline
#define GENAI_UNROLL _Pragma("GCC unroll 32")
#endif

// Passes a GENAI_INLINE function to another. GCC cannot always inline one through a pointer.
#define GENAI_CALLING(...) \
  [](auto... arguments) __attribute__((always_inline)) { return __VA_ARGS__(arguments...); }

namespace genai_ops::cpu {
namespace {

template <class T, int kCount>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kCount * sizeof(T))));
};

template <class T, int kCount>
using Vector = typename VectorOf<T, kCount>::Type;

// The base of an instruction set's primitives.
template <int kWords>
struct VectorTypes {
  static constexpr int kLanes = kWords;
  static constexpr bool kFused = true;  // Whether `fma` rounds only once.
  using F32 = Vector<float, kWords>;
  using U32 = Vector<uint32_t, kWords>;
  using I32 = Vector<int32_t, kWords>;
  using U16 = Vector<uint16_t, 2 * kWords>;
};

template <class T>
GENAI_INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

template <class T>
GENAI_INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof(T));
}

template <class V>
inline constexpr int kLanesOf = sizeof(V) / sizeof(V{}[0]);

// Subtracting zero keeps -0, which adding it would not.
template <class V, class T>
GENAI_INLINE V splat(T value) {
  return value - V{};
}

// Each gives `b` if either is NaN.
template <class V>
GENAI_INLINE V min(V a, V b) {
  return a < b ? a : b;
}

template <class V>
GENAI_INLINE V max(V a, V b) {
  return a > b ? a : b;
}

// Lane i of the result is lane Pick::lane(i) of a followed by b. For 32-bit lanes.
template <class Pick, class V, int... kLane>
GENAI_INLINE V shuffle(V a, V b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick::lane(kLane)...);
#else
  return __builtin_shuffle(a, b, Vector<int32_t, sizeof...(kLane)>{Pick::lane(kLane)...});
#endif
}

template <class Pick, class V>
GENAI_INLINE V shuffle(V a, V b) {
  return shuffle<Pick>(a, b, std::make_integer_sequence<int, kLanesOf<V>>{});
}

template <int kDistance>
struct Partner {
  static constexpr int lane(int i) { return i ^ kDistance; }
};

// Folds the lanes pairwise, in a fixed order.
template <class V, int kDistance = kLanesOf<V> / 2, class Combine>
GENAI_INLINE auto reduce(V v, Combine combine) {
  if constexpr (kDistance == 0) {
    return v[0];
  } else {
    return reduce<V, kDistance / 2>(combine(v, shuffle<Partner<kDistance>>(v, v)), combine);
  }
}

// The even (or odd) runs of kRun lanes from two vectors, alternating between them.
template <int kLanes, int kRun, bool kOdd>
struct AlternateRuns {
  static constexpr int lane(int i) {
    return (i & ~kRun) + (kOdd ? kRun : 0) + ((i & kRun) ? kLanes : 0);
  }
};

// Transposes a square by swapping its off-diagonal blocks, at every block size.
template <class V, int kRun = kLanesOf<V> / 2>
GENAI_INLINE void transpose_square(V* rows) {
  constexpr int kLanes = kLanesOf<V>;
  GENAI_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if (i & kRun) continue;
    const V upper = rows[i], lower = rows[i + kRun];
    rows[i] = shuffle<AlternateRuns<kLanes, kRun, false>>(upper, lower);
    rows[i + kRun] = shuffle<AlternateRuns<kLanes, kRun, true>>(upper, lower);
  }
  if constexpr (kRun > 1) transpose_square<V, kRun / 2>(rows);
}

// Keeps arithmetic in the order written. GCC would do all of one kind first, and spill the results.
template <class V>
GENAI_INLINE V in_a_register(V v) {
#ifdef __AVX2__
  asm volatile("" : "+v"(v));
#endif
  return v;
}

GENAI_INLINE void prefetch_l1(const void* address) { __builtin_prefetch(address, 0, 3); }
GENAI_INLINE void prefetch_l2(const void* address) { __builtin_prefetch(address, 0, 2); }

// The end of a row, padded with zeros, so that a whole-vector load stays inside the caller's data.
template <int64_t kBytes>
struct Padded {
  alignas(16) uint8_t bytes[kBytes] = {};

  Padded(const uint8_t* from, int64_t size) { std::memcpy(bytes, from, size); }
};

// Calls body(from, to, index) on runs of kCount elements. A last, short run goes through buffers.
template <int64_t kCount, int64_t kInSize, int64_t kOutSize, class Body>
GENAI_INLINE void map_runs(const uint8_t* in, uint8_t* out, int64_t count, Body body) {
  int64_t at = 0;
  for (; at + kCount <= count; at += kCount) body(in + at * kInSize, out + at * kOutSize, at);
  if (at < count) {
    uint8_t end[kCount * kOutSize];
    body(Padded<kCount * kInSize>(in + at * kInSize, (count - at) * kInSize).bytes, end, at);
    std::memcpy(out + at * kOutSize, end, (count - at) * kOutSize);
  }
}

}  // namespace
}  // namespace genai_ops::cpu
