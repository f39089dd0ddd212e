// One cast of one buffer, and the helpers that turn its run-time facts into template arguments.
#pragma once

#include "core/format.h"
#include "core/random.h"

namespace jaxcast {

// Elements of 2 and 4 bits are packed, low bits first. One of 6 bits has a byte to itself.
struct BufferCast {
  Cast cast;
  const uint8_t* in;
  uint8_t* out;
  uint64_t count;
  Noise noise;

  bool needs_64_bits() const { return cast.source.bits == 64 || cast.target.bits == 64; }
};

// Calls `run` with `value` as a compile-time constant, if it is one of `kChoices`.
template <auto... kChoices, class T, class Run>
void Specialize(T value, Run&& run) {
  ((value == static_cast<T>(kChoices) ? run(std::integral_constant<decltype(kChoices), kChoices>{})
                                      : void()),
   ...);
}

template <class Run>
void WithWidth(uint64_t bits, Run&& run) {
  Specialize<2, 4, 8, 16, 32, 64>(bits, run);
}

// The smallest unsigned type of at least `kBits` bits.
template <int kBits>
using Storage = std::conditional_t<
    kBits <= 8, uint8_t,
    std::conditional_t<kBits == 16, uint16_t, std::conditional_t<kBits == 32, uint32_t, uint64_t>>>;

}  // namespace jaxcast
