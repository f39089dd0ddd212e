// Vectors, and the few operations on them that differ between instruction sets.
//
// Each kernel is written once, on the compiler's vector types, and compiled once for each set.
// JAXCAST_AVX512, JAXCAST_AVX2 or JAXCAST_NEON names the set. With none, the code is portable.
#pragma once

#include <array>

#include "core/format.h"

#if defined(JAXCAST_AVX512)
#include <immintrin.h>
#define JAXCAST_SET avx512
#define JAXCAST_VECTOR_BYTES 64
#elif defined(JAXCAST_AVX2)
#include <immintrin.h>
#define JAXCAST_SET avx2
#define JAXCAST_VECTOR_BYTES 32
#elif defined(JAXCAST_NEON)
#include <arm_neon.h>
#define JAXCAST_SET neon
#define JAXCAST_VECTOR_BYTES 16
#else
#define JAXCAST_SET portable
#define JAXCAST_VECTOR_BYTES 16
#endif

// A loop over an array of vectors must be unrolled, or the array stays in memory.
#define JAXCAST_UNROLL _Pragma("GCC unroll 8")

// A hot loop is a function of its own, with all that it calls inlined, so it has all the registers.
#define JAXCAST_LOOP __attribute__((flatten, noinline))

namespace jaxcast::cpu::JAXCAST_SET {

constexpr size_t kBytes = JAXCAST_VECTOR_BYTES;
constexpr size_t kLanes = kBytes / 4;

using U8 = uint8_t __attribute__((vector_size(kBytes)));
using U16 = uint16_t __attribute__((vector_size(kBytes)));
using I16 = int16_t __attribute__((vector_size(kBytes)));
using U32 = uint32_t __attribute__((vector_size(kBytes)));
using I32 = int32_t __attribute__((vector_size(kBytes)));
using F32 = float __attribute__((vector_size(kBytes)));

template <class Vector>
using Pair = std::array<Vector, 2>;

// The two halves of 32-bit lanes. Of a float32, the high one is a bfloat16, rounded toward zero.
struct Halves {
  U16 high, low;
};

// Buffers need not be aligned.
template <class T>
T Load(const void* from) {
  T value;
  memcpy(&value, from, sizeof(T));
  return value;
}

template <class T>
void Store(void* to, T value) {
  memcpy(to, &value, sizeof(T));
}

// The address may lie outside the array.
inline void Prefetch(const uint8_t* array, uint64_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(array) + offset), 0,
                     2);
}

template <class Vector, class Number>
Vector Splat(Number number) {
  using Lane = std::remove_reference_t<decltype(Vector{}[0])>;
  return static_cast<Lane>(number) - Vector{};  // adding would turn -0 into +0
}

inline F32 ToFloat(I32 x) { return __builtin_convertvector(x, F32); }
// Each value must fit: x86 and Arm give different results for one that does not.
inline I32 Truncate(F32 x) { return __builtin_convertvector(x, I32); }

inline float Sum(F32 x) {
  using Quad = float __attribute__((vector_size(16)));
  const auto quads = BitCast<std::array<Quad, kLanes / 4>>(x);
  Quad sum = quads[0];
  for (size_t i = 1; i < quads.size(); ++i) sum += quads[i];
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

}  // namespace jaxcast::cpu::JAXCAST_SET

// Each of these defines the same operations. The portable one says what they do.
#if defined(JAXCAST_AVX512)
#include "cpu/simd_avx512.h"
#elif defined(JAXCAST_AVX2)
#include "cpu/simd_avx2.h"
#elif defined(JAXCAST_NEON)
#include "cpu/simd_neon.h"
#else
#include "cpu/simd_portable.h"
#endif
