// Fast paths from float32 and bfloat16, for the CUDA kernels. Where `Applies` says so, each takes
// the bits of a float32, and returns a word whose low byte is the general cast's result. They use
// float arithmetic only where a flushed subnormal is harmless.
#pragma once

#include "core/format.h"

namespace jaxcast {

namespace float32 {
constexpr int kMantissaBits = 23, kBias = 127;
constexpr uint32_t kMagnitudeMask = 0x7FFFFFFF, kInfinity = 0x7F800000;

// The float32 bits of a normal code of `format`, as if every code were a number.
inline uint32_t FromCode(uint64_t code, const Format& format) {
  return (code << (kMantissaBits - format.mantissa_bits)) +
         ((kBias - format.bias) << kMantissaBits);
}
}  // namespace float32

// To a float of up to 8 bits, to nearest: the adder does the rounding.
//
// Adding a power of two whose last mantissa bit weighs one step of the target leaves the rounded
// count of steps in the low bits of the sum. The addend's own low bits hold the code that those
// steps start from, so the low byte of the sum is the result.
class RoundByAdding {
 public:
  static bool Applies(const Cast& cast) {
    return cast.source.is_float32_prefix() && cast.target.is_float() && cast.target.bits <= 8 &&
           cast.target.is_signed() && cast.target.kind != Kind::kFnuz &&
           cast.modes.rounding == Rounding::kNearestEven &&
           cast.modes.infinite_limit == cast.modes.positive_limit;
  }

  explicit RoundByAdding(const Cast& cast)
      : limit_(float32::FromCode(cast.modes.positive_limit, cast.target)),
        first_field_(cast.target.min_exponent() + float32::kBias),
        per_field_((1 << float32::kMantissaBits) + (1 << cast.target.mantissa_bits)),
        offset_(((float32::kMantissaBits - cast.target.mantissa_bits) << float32::kMantissaBits) -
                (first_field_ << cast.target.mantissa_bits)),
        sign_bit_(cast.target.sign_bit()),
        nan_code_(cast.modes.nan_code) {}

  JAXCAST_INLINE uint32_t operator()(int32_t bits) const {
    const int32_t magnitude = bits & float32::kMagnitudeMask;
    const int32_t limited = Min(magnitude, limit_);
    const uint32_t addend =
        Max(limited >> float32::kMantissaBits, first_field_) * per_field_ + offset_;
    const uint32_t sum = BitCast<uint32_t>(BitCast<float>(limited) + BitCast<float>(addend));
    const uint32_t result = sum | ((bits >> 31) & sign_bit_);
    return magnitude > int32_t{float32::kInfinity} ? nan_code_ : result;
  }

 private:
  int32_t limit_, first_field_;
  uint32_t per_field_, offset_, sign_bit_, nan_code_;
};

// Saturating, to an integer of up to 8 bits: clamp the magnitude, then let the hardware convert.
template <Rounding kRounding>
class ClampAndConvert {
 public:
  static bool Applies(const Cast& cast) {
    return cast.source.is_float32_prefix() && !cast.target.is_float() && cast.target.bits <= 8 &&
           cast.target.kind != Kind::kBool && cast.modes.rounding == kRounding &&
           cast.modes.overflow == Overflow::kSaturate;
  }

  explicit ClampAndConvert(const Cast& cast)
      : highest_(BitCast<int32_t>(static_cast<float>(cast.target.max_code))),
        lowest_(BitCast<uint32_t>(-static_cast<float>(cast.target.sign_bit()))),
        code_mask_(cast.target.code_mask()),
        nan_code_(cast.modes.nan_code & code_mask_) {}

  JAXCAST_INLINE uint32_t operator()(int32_t bits) const {
    // A signed minimum limits only positive floats, and an unsigned one only negative floats.
    const float value = BitCast<float>(Min<uint32_t>(Min<int32_t>(bits, highest_), lowest_));
    // Beside 1.5 * 2^23 the last mantissa bit weighs 1, so the sum ends in the nearest integer.
    const uint32_t result = kRounding == Rounding::kNearestEven
                                ? BitCast<uint32_t>(value + 0x1.8p23f)
                                : uint32_t(static_cast<int32_t>(value));
    const int32_t magnitude = bits & float32::kMagnitudeMask;
    return magnitude > int32_t{float32::kInfinity} ? nan_code_ : result & code_mask_;
  }

 private:
  int32_t highest_;
  uint32_t lowest_, code_mask_, nan_code_;
};

// Calls `run` with the fast path that applies, if there is one.
template <class Run>
bool WithFastPath(const Cast& cast, Run&& run) {
  using Truncate = ClampAndConvert<Rounding::kTowardZero>;
  using Nearest = ClampAndConvert<Rounding::kNearestEven>;
  if (RoundByAdding::Applies(cast)) return run(RoundByAdding(cast)), true;
  if (Truncate::Applies(cast)) return run(Truncate(cast)), true;
  if (Nearest::Applies(cast)) return run(Nearest(cast)), true;
  return false;
}

}  // namespace jaxcast
