// What the simulated programs need to know about the processor that they are compiled for.
#pragma once

#include <cfenv>
#include <cstdint>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

// A function of each instruction set, in the order of `SETS` in sanitized.py.
#ifdef __aarch64__
#define JAXCAST_IN_EACH_SET(function) {cpu::portable::function, cpu::neon::function}
#else
#define JAXCAST_IN_EACH_SET(function) \
  {cpu::portable::function, cpu::avx2::function, cpu::avx512::function}
#endif

// While this lives, float arithmetic flushes subnormals to zero, as it does on XLA's threads.
class FlushingSubnormals {
 public:
  FlushingSubnormals() {
    std::fegetenv(&before_);
#ifdef __aarch64__
    constexpr uint64_t kFz = 1 << 24, kFz16 = 1 << 19;
    uint64_t fpcr;
    asm volatile("mrs %0, fpcr" : "=r"(fpcr));
    asm volatile("msr fpcr, %0" : : "r"(fpcr | kFz | kFz16) : "memory");
#else
    constexpr uint32_t kResults = 1 << 15, kOperands = 1 << 6;
    _mm_setcsr(_mm_getcsr() | kResults | kOperands);
#endif
  }
  ~FlushingSubnormals() { std::fesetenv(&before_); }

 private:
  std::fenv_t before_;
};
