// Fast casts from float32 values, in lanes as narrow as the types allow.
//
// Where `Applies` says so, each gives the general cast's codes. They use float arithmetic only
// where a flushed subnormal is harmless. A call takes two vectors of float32 bits and their random
// bits.
#pragma once

#include "core/fast.h"
#include "cpu/sources.h"

namespace jaxcast::cpu::JAXCAST_SET {

inline I16 MagnitudeOf(U16 bfloat16) { return I16(bfloat16 & 0x7FFF); }
inline U16 IsNegative(U16 bfloat16) { return U16(I16(bfloat16) >> 15); }

// RoundOff in core/round.h, as what to add to a fraction of `kBits` bits before dropping it.
template <Rounding kRounding, int kBits>
U16 Increment(U16 kept, U16 negative, U16 noise) {
  constexpr uint16_t kAlmostOne = (1 << kBits) - 1, kAlmostHalf = kAlmostOne / 2;
  switch (kRounding) {
    case Rounding::kNearestEven: return (kept & 1) + kAlmostHalf;
    case Rounding::kNearestAway: return Splat<U16>(kAlmostHalf + 1);
    case Rounding::kTowardZero: break;
    case Rounding::kUp: return ~negative & kAlmostOne;
    case Rounding::kDown: return negative & kAlmostOne;
    case Rounding::kToOdd: return ((kept & 1) - 1) & kAlmostOne;
    case Rounding::kStochastic: return noise >> (16 - kBits);
  }
  return U16{};
}

// Only these modes treat the two signs differently.
template <Rounding kRounding>
I16 LimitOf(U16 negative, I16 for_positive, I16 for_negative) {
  if (kRounding != Rounding::kUp && kRounding != Rounding::kDown) return for_positive;
  return for_positive ^ ((for_positive ^ for_negative) & I16(negative));
}

// The last step for a float target: the sign, infinity and NaN.
class SignAndSpecials {
 public:
  static bool Applies(const Format& f) {
    return f.is_float() && f.is_signed() && f.kind != Kind::kFnuz;
  }

  explicit SignAndSpecials(const Cast& cast)
      : sign_bit_(Splat<U16>(cast.target.sign_bit())),
        infinite_limit_(cast.modes.infinite_limit),
        nan_code_(cast.modes.nan_code) {}

  U16 operator()(U16 code, Halves x) const {
    constexpr int16_t kInfinity = float32::kInfinity >> 16;
    const U16 sign = IsNegative(x.high) & sign_bit_;
    const I16 magnitude = MagnitudeOf(x.high), is_special = magnitude > kInfinity - 1;
    if (__builtin_expect(!Any(is_special), true)) return code | sign;
    const I16 is_nan = (magnitude > kInfinity) | (is_special & (x.low != 0));
    return is_nan ? Splat<U16>(nan_code_)
                  : (is_special ? Splat<U16>(infinite_limit_) : code) | sign;
  }

 private:
  U16 sign_bit_;
  uint16_t infinite_limit_, nan_code_;
};

template <Rounding kRounding>
class ToBfloat16 {
 public:
  static bool Applies(const Cast& cast) { return IsBfloat16(cast.target); }

  explicit ToBfloat16(const Cast& cast)
      : finish_(cast),
        positive_limit_(Splat<I16>(cast.modes.positive_limit)),
        negative_limit_(Splat<I16>(cast.modes.negative_limit)) {}

  U16 operator()(Pair<U32> bits, Pair<U32> noise) const {
    const Halves x = Split(bits);
    const U16 negative = IsNegative(x.high);
    const U16 increment = Increment<kRounding, 16>(x.high, negative, Split(noise).high);
    const U16 rounded = U16(MagnitudeOf(x.high)) - U16(x.low > ~increment);  // true is -1
    const I16 limit = LimitOf<kRounding>(negative, positive_limit_, negative_limit_);
    return InOrder(finish_(U16(Min(I16(rounded), limit)), x));
  }

 private:
  SignAndSpecials finish_;
  I16 positive_limit_, negative_limit_;
};

// To a float of up to 8 bits, in any mode but stochastic. A magnitude becomes the target's code in
// fixed point, with 9 bits of fraction.
template <Rounding kRounding>
class ToSmallFloat {
 public:
  static bool Applies(const Cast& cast) {
    return SignAndSpecials::Applies(cast.target) && cast.target.bits <= 8;
  }

  explicit ToSmallFloat(const Cast& cast)
      : finish_(cast),
        positive_limit_(
            Splat<I16>(float32::FromCode(cast.modes.positive_limit, cast.target) >> 16)),
        negative_limit_(
            Splat<I16>(float32::FromCode(cast.modes.negative_limit, cast.target) >> 16)),
        normal_shift_(Splat<I16>(cast.target.mantissa_bits + 2)),
        quarter_step_((Splat<I16>(float32::kBias + cast.target.min_exponent()) - normal_shift_)
                      << 7) {}

  // Rounding to odd first changes no result, since bfloat16 has two bits and more to spare.
  U16 operator()(Pair<U32> bits, Pair<U32>) const {
    const Halves x = Split(bits);
    return (*this)(InOrder(x.high | Min(x.low, Splat<U16>(1))));
  }

  U16 operator()(U16 bfloat16) const {
    const U16 negative = IsNegative(bfloat16);
    const I16 magnitude = MagnitudeOf(bfloat16);
    const I16 limited =
        Min(magnitude, LimitOf<kRounding>(negative, positive_limit_, negative_limit_));
    // All values below a quarter of the least step round as that does, but for zero.
    const I16 above = I16(Excess(U16(limited), U16(quarter_step_)));
    const I16 shift = Min(above >> 7, normal_shift_);
    // Taking the shift out of the exponent field leaves the target's field, or the implicit bit.
    const U16 fixed = ShiftLanesLeft(U16(above - (shift << 7) + 0x80), U16(shift));
    U16 code = (fixed + Increment<kRounding, 9>(fixed >> 9, negative, U16{})) >> 9;
    if (kRounding >= Rounding::kUp) code &= U16(magnitude != 0);  // up, down and to odd
    return finish_(code, {bfloat16, U16{}});
  }

 private:
  SignAndSpecials finish_;
  I16 positive_limit_, negative_limit_, normal_shift_, quarter_step_;
};

// To float16 or a smaller float. Stochastic rounding needs 32 bits of the fraction.
class ToFloatStochastically {
 public:
  static bool Applies(const Cast& cast) {
    return SignAndSpecials::Applies(cast.target) &&
           (cast.target.bits <= 8 || IsFloat16(cast.target));
  }

  explicit ToFloatStochastically(const Cast& cast)
      : finish_(cast),
        limit_(Splat<I32>(float32::FromCode(cast.modes.positive_limit, cast.target))),
        first_field_(Splat<I32>(float32::kBias + cast.target.min_exponent())),
        drop_at_zero_(first_field_ +
                      static_cast<int>(float32::kMantissaBits - cast.target.mantissa_bits)) {}

  U16 operator()(Pair<U32> bits, Pair<U32> noise) const {
    const U16 code = Split({Round(bits[0], noise[0]), Round(bits[1], noise[1])}).low;
    return InOrder(finish_(code, Split(bits)));
  }

 private:
  U32 Round(U32 bits, U32 noise) const {
    const I32 limited = Min(I32(bits & float32::kMagnitudeMask), limit_);
    const I32 field = Min(limited >> 23, first_field_);
    // This gives float32's subnormals an implicit bit, but all of their bits are dropped.
    const U32 steps = U32(limited - (field << 23) + (1 << 23)), drop = U32(drop_at_zero_ - field);
    const U32 fraction = ShiftLanesLeft(steps, 32 - drop) | ShiftLanesRight(steps, drop - 32);
    return ShiftLanesRight(steps, drop) - U32(fraction > ~noise);  // true is -1
  }

  SignAndSpecials finish_;
  I32 limit_, first_field_, drop_at_zero_;
};

// The same cast, but faster. The fraction's first bits nearly always decide the result, so this
// estimates each code. A vector with a doubtful lane, NaN or infinity goes to the class above.
class ToFloatByEstimate {
 public:
  static bool Applies(const Cast& cast) { return ToFloatStochastically::Applies(cast); }

  explicit ToFloatByEstimate(const Cast& cast)
      : in_full_(cast),
        least_normal_(Splat<I32>((float32::kBias + cast.target.min_exponent()) << 23)),
        offset_(U32(1 - least_normal_)),
        fraction_bits_(Splat<U32>(float32::kMantissaBits - cast.target.mantissa_bits)),
        limit_(Splat<I16>(cast.modes.positive_limit)),
        sign_bit_(Splat<U16>(cast.target.sign_bit())) {
    const U32 infinity = Splat<U32>(float32::kInfinity);
    below_infinity_ = Codes(Estimate(infinity, U32{}), Estimate(infinity, U32{})) - 1;
  }

  U16 operator()(Pair<U32> bits, Pair<U32> noise) const {
    const U32 first = Estimate(bits[0], noise[0]), second = Estimate(bits[1], noise[1]);
    const I16 codes = Codes(first, second);
    if (__builtin_expect(Any(IsInDoubt(first, second) | (codes > below_infinity_)), false))
      return in_full_(bits, noise);
    const U16 sign = IsNegative(U16(Saturate(I32(bits[0]), I32(bits[1])))) & sign_bit_;
    return InOrder(U16(Min(codes, limit_)) | sign);
  }

 private:
  // The code plus the noise, in fixed point. In units of its last place, rounding the sum moves it
  // by up to a half, and cutting the noise short takes away less than 1. The offset adds 1, so it
  // is too high by at most 1.5, and too low by less than 0.5.
  U32 Estimate(U32 bits, U32 noise) const {
    // A normal value is doubled, and a smaller one is added to the least normal. Either way, the
    // sum's bits are those of the least normal, plus the code and its fraction.
    const I32 magnitude = I32(bits & float32::kMagnitudeMask);
    const U32 sum = U32(F32(magnitude) + F32(Max(magnitude, least_normal_)));
    return sum + offset_ + ShiftLanesRight(noise, 32 - fraction_bits_);
  }

  I16 Codes(U32 first, U32 second) const {
    return Saturate(I32(ShiftLanesRight(first, fraction_bits_)),
                    I32(ShiftLanesRight(second, fraction_bits_)));
  }

  // An estimate's error can reach its code only if its fraction is 0 or 1.
  I16 IsInDoubt(U32 first, U32 second) const {
    const U32 mask = ShiftLanesLeft(Splat<U32>(1), fraction_bits_) - 2;
    return I16(Min(first & mask, second & mask) == 0);
  }

  ToFloatStochastically in_full_;
  I32 least_normal_;
  U32 offset_, fraction_bits_;
  I16 limit_, below_infinity_;
  U16 sign_bit_;
};

// To float16, to nearest even, by the hardware. That cannot tell an overflow from infinity.
class ToNearestFloat16 {
 public:
  static bool Applies(const Cast& cast) {
    return IsFloat16(cast.target) && cast.modes.infinite_limit == cast.modes.positive_limit;
  }

  explicit ToNearestFloat16(const Cast& cast)
      : limit_(Splat<I16>(cast.modes.positive_limit)), nan_code_(Splat<U16>(cast.modes.nan_code)) {}

  U16 operator()(Pair<U32> bits, Pair<U32>) const {
    const U16 code = ToFloat16(F32(bits[0]), F32(bits[1]));
    const I16 magnitude = I16(code & 0x7FFF);
    return magnitude > 0x7C00 ? nan_code_ : (code & 0x8000) | U16(Min(magnitude, limit_));
  }

 private:
  I16 limit_;
  U16 nan_code_;
};

// Saturating, to an integer of up to 16 bits: clamp the magnitude, then let the hardware convert.
template <Rounding kRounding>
class ToSmallInteger {
 public:
  static bool Applies(const Cast& cast) {
    return !cast.target.is_float() && cast.target.kind != Kind::kBool && cast.target.bits <= 16 &&
           cast.modes.overflow == Overflow::kSaturate;
  }

  explicit ToSmallInteger(const Cast& cast)
      : highest_(I32(Splat<F32>(cast.target.max_code))),
        lowest_(U32(-Splat<F32>(cast.target.sign_bit()))),
        code_mask_(Splat<U32>(cast.target.code_mask())),
        nan_code_(Splat<U32>(cast.modes.nan_code)) {}

  U16 operator()(Pair<U32> bits, Pair<U32>) const { return Narrow(Round(bits[0]), Round(bits[1])); }

 private:
  U32 Round(U32 bits) const {
    // A signed minimum limits only positive floats, and an unsigned one only negative floats.
    const F32 value = F32(Min(U32(Min(I32(bits), highest_)), lowest_));
    // Beside 1.5 * 2^23 the last mantissa bit weighs 1, so the sum ends in the nearest integer.
    const U32 result =
        kRounding == Rounding::kNearestEven ? U32(value + 0x1.8p23f) : U32(Truncate(value));
    return (F32(bits) != F32(bits) ? nan_code_ : result) & code_mask_;
  }

  I32 highest_;
  U32 lowest_, code_mask_, nan_code_;
};

// Saturating, toward zero.
class ToInt32 {
 public:
  static bool Applies(const Cast& cast) {
    return cast.target.kind == Kind::kSigned && cast.target.bits == 32 &&
           cast.modes.overflow == Overflow::kSaturate;
  }

  explicit ToInt32(const Cast& cast) : nan_code_(Splat<I32>(cast.modes.nan_code)) {}

  Pair<I32> operator()(Pair<U32> bits, Pair<U32>) const { return {Round(bits[0]), Round(bits[1])}; }

 private:
  I32 Round(U32 bits) const {
    // The last float32 below 2^31 lacks only the low 7 bits of the largest integer.
    const I32 highest = I32(Splat<F32>(0x1p31f - 128));
    const F32 value = F32(Min(U32(Min(I32(bits), highest)), U32(Splat<F32>(-0x1p31f))));
    const I32 result = Truncate(value) | ((I32(bits) > highest) & 127);
    return F32(bits) != F32(bits) ? nan_code_ : result;
  }

  I32 nan_code_;
};

template <class T>
constexpr T* kType = nullptr;

// Calls `run` with the fast cast that applies to float32 values, if there is one.
template <class Run>
bool WithTarget(const Cast& cast, Run&& run) {
  using R = Rounding;
  bool found = false;
  const auto offer = [&](auto* type) {
    using Target = std::remove_pointer_t<decltype(type)>;
    if (!found && Target::Applies(cast)) found = true, run(Target(cast));
  };
  Specialize<R::kNearestEven, R::kNearestAway, R::kTowardZero, R::kUp, R::kDown, R::kToOdd,
             R::kStochastic>(cast.modes.rounding, [&](auto mode) {
    constexpr R kMode = decltype(mode)::value;
    offer(kType<ToBfloat16<kMode>>);
    if constexpr (kMode == R::kStochastic) offer(kType<ToFloatByEstimate>);
    if constexpr (kMode != R::kStochastic) offer(kType<ToSmallFloat<kMode>>);
    if constexpr (kMode == R::kNearestEven) offer(kType<ToNearestFloat16>);
    if constexpr (kMode == R::kNearestEven || kMode == R::kTowardZero)
      offer(kType<ToSmallInteger<kMode>>);
    if constexpr (kMode == R::kTowardZero) offer(kType<ToInt32>);
  });
  return found;
}

}  // namespace jaxcast::cpu::JAXCAST_SET
