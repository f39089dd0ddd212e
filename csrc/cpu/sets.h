// The CPU's kernels, as compiled for each instruction set, and the choice among them.
#pragma once

#include <functional>

#if defined(JAXCAST_HAS_NEON) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "core/buffer_cast.h"

namespace jaxcast::cpu {

inline uint64_t DivideUp(uint64_t a, uint64_t b) { return (a + b - 1) / b; }

// A range of a cast starts at a multiple of this, which is a whole number of bytes and of vectors.
constexpr uint32_t kTile = 512;

constexpr uint64_t kMostRows = 8;

// The sizes of a product of a few rows with each of a stack of narrow matrices.
// jaxcast/_products/narrow_kernel.py fills this in.
struct ProductShape {
  uint64_t matrices;       // that the weight holds, of which the product takes `batch`
  uint64_t height, width;  // of each, in row-major order
  uint64_t block_matrices, block_height, block_width;  // how many share a scale
  uint64_t batch, rows;
  uint64_t sums_width;  // 1 for weights stored as [out, in], and 0 for [in, out]
  uint64_t has_zero_points;
  uint64_t tensor_scale_matrices;  // how many share a tensor scale, or 0 if there is none

  uint64_t inputs() const { return sums_width ? width : height; }
  uint64_t outputs() const { return sums_width ? height : width; }
};

struct Product {
  Format element, scale;
  ProductShape shape;
  uint64_t first_matrix;
  const uint8_t *elements, *scales, *zero_points;  // 4-bit ones are packed, low bits first
  const uint8_t* tensor_scales;                    // float32
  const float* rows;                               // [batch, rows, inputs]
  float* out;                                      // [batch, rows, outputs]
};

class Threads {
 public:
  virtual ~Threads() = default;
  virtual uint64_t count() const = 0;
  // Calls `task` with each number below `tasks`, on up to `threads` threads, and waits for all.
  virtual void Run(uint64_t tasks, uint64_t threads,
                   const std::function<void(uint64_t)>& task) const = 0;
};

// CastRange casts the elements from `begin`, a multiple of `kTile`, up to `end`.
#define JAXCAST_DECLARE_KERNELS(set)                                    \
  namespace set {                                                       \
  void CastRange(const BufferCast& work, uint64_t begin, uint64_t end); \
  void Multiply(const Product& product, const Threads& threads);        \
  }

JAXCAST_DECLARE_KERNELS(portable)
JAXCAST_DECLARE_KERNELS(avx2)
JAXCAST_DECLARE_KERNELS(avx512)
JAXCAST_DECLARE_KERNELS(neon)

namespace portable {
// Whether the cast has a loop of its own. That is the same in every set.
bool IsFast(const Cast& cast);
}  // namespace portable

struct InstructionSet {
  const char* name;
  decltype(&portable::CastRange) cast_range;
  decltype(&portable::Multiply) multiply;
};

#ifdef JAXCAST_HAS_NEON
// Every AArch64 processor has NEON, but the set is compiled with its dot products too.
inline bool HasDotProducts() {
#if defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__APPLE__)
  return true;
#else
  return false;
#endif
}
#endif

inline InstructionSet BestInstructionSet() {
#ifdef JAXCAST_HAS_AVX512
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    return {"AVX-512", avx512::CastRange, avx512::Multiply};
  }
#endif
#ifdef JAXCAST_HAS_AVX2
  __builtin_cpu_init();
  // Every processor with these two has F16C too, which older compilers cannot ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return {"AVX2", avx2::CastRange, avx2::Multiply};
  }
#endif
#ifdef JAXCAST_HAS_NEON
  if (HasDotProducts()) return {"NEON", neon::CastRange, neon::Multiply};
#endif
  return {"portable", portable::CastRange, portable::Multiply};
}

}  // namespace jaxcast::cpu
