// The CPU's kernels, as compiled for each instruction set, and the choice among them.
#pragma once

#if defined(JAXCAST_HAS_NEON) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "core/buffer_cast.h"
#include "cpu/product.h"

namespace jaxcast::cpu {

// A range of a cast starts at a multiple of this, which is a whole number of bytes and of vectors.
constexpr uint32_t kTile = 512;

// CastRange casts the elements from `begin`, a multiple of `kTile`, up to `end`.
#define JAXCAST_DECLARE_KERNELS(set)                                                          \
  namespace set {                                                                             \
  void CastRange(const BufferCast& work, uint64_t begin, uint64_t end);                       \
  void MultiplyInFloats(const Product& product, const Threads& threads);                      \
  bool MultiplyInIntegers(const Product& product, const Threads& threads);                    \
  void RoundRows(const Product&, const Threads&, int8_t*, uint32_t*);                         \
  inline constexpr ProductKernels kProducts{MultiplyInFloats, MultiplyInIntegers, RoundRows}; \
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
  ProductKernels products;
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
    InstructionSet set{"AVX-512", avx512::CastRange, avx512::kProducts};
    if (!__builtin_cpu_supports("avx512vnni")) set.products.in_integers = avx2::MultiplyInIntegers;
    return set;
  }
#endif
#ifdef JAXCAST_HAS_AVX2
  __builtin_cpu_init();
  // Every processor with these two has F16C too, which older compilers cannot ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return {"AVX2", avx2::CastRange, avx2::kProducts};
  }
#endif
#ifdef JAXCAST_HAS_NEON
  if (HasDotProducts()) return {"NEON", neon::CastRange, neon::kProducts};
#endif
  return {"portable", portable::CastRange, portable::kProducts};
}

}  // namespace jaxcast::cpu
