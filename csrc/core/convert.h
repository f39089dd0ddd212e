// The general cast of one element: decode, round, encode.
//
// Only integer arithmetic decides a result, so threads that flush subnormals get it right. The
// formats' traits become masks in the constructors, which leaves the casts free of branches.
// `Word` is uint32_t if both formats fit in it, else uint64_t. Codes are zero-extended.
#pragma once

#include "core/format.h"
#include "core/round.h"

namespace jaxcast {

// The number ±significand * 2^exponent. NaN and infinity read as large numbers.
template <class Word>
struct Exact {
  Word significand;
  Signed<Word> exponent;
  bool negative, is_nan, is_inf;
};

// The position of the highest set bit, or 0 for 0.
JAXCAST_INLINE int32_t TopBit(uint32_t x) {
#ifdef __CUDA_ARCH__
  return 31 - __clz(x | 1);
#else
  // AVX2 cannot count zeros, but it can convert. Clearing the second bit stops a round up.
  const uint32_t half = (x >> 1) & ~(x >> 2);
  const int32_t field = BitCast<int32_t>(static_cast<float>(static_cast<int32_t>(half))) >> 23;
  return Max(field - 126, 0);
#endif
}

JAXCAST_INLINE int64_t TopBit(uint64_t x) {
  const uint32_t high = static_cast<uint32_t>(x >> 32);
  return high ? 32 + TopBit(high) : TopBit(static_cast<uint32_t>(x));
}

template <class W>
class IntegerSource {
 public:
  using Word = W;
  explicit IntegerSource(const Format& f)
      : sign_bit_(f.sign_bit()),
        code_mask_(f.code_mask()),
        last_code_(f.kind == Kind::kBool ? 1 : f.code_mask()) {}

  JAXCAST_INLINE Exact<Word> Decode(Word code) const {
    code = Min(code, last_code_);  // any byte but zero holds True, which is 1
    const bool negative = (code & sign_bit_) != 0;
    return {Select<Word>(negative, -code & code_mask_, code), 0, negative, false, false};
  }

 private:
  Word sign_bit_, code_mask_, last_code_;
};

template <class W>
class FloatSource {
 public:
  using Word = W;
  explicit FloatSource(const Format& f)
      : sign_bit_(f.sign_bit()),
        mantissa_bits_(f.mantissa_bits),
        first_field_(f.has_zero()),
        offset_(f.bias + f.mantissa_bits),
        last_number_(f.max_code + (f.kind == Kind::kIeee)),
        inf_code_(f.kind == Kind::kIeee ? f.max_code + 1 : ~uint64_t{0}),
        lone_nan_code_(f.kind == Kind::kFnuz ? f.sign_bit() : ~uint64_t{0}) {}

  JAXCAST_INLINE Exact<Word> Decode(Word code) const {
    const Word magnitude = code & ~sign_bit_;
    const Word field = Max<Word>(magnitude >> mantissa_bits_, first_field_);
    // Taking all but 1 out of the exponent field leaves the implicit bit in its place.
    return {magnitude - ((field - 1) << mantissa_bits_), static_cast<Signed<Word>>(field - offset_),
            code != magnitude,
            static_cast<bool>((magnitude > last_number_) | (code == lone_nan_code_)),
            magnitude == inf_code_};
  }

 private:
  Word sign_bit_, mantissa_bits_, first_field_, offset_, last_number_, inf_code_, lone_nan_code_;
};

template <class Word>
class BoolTarget {
 public:
  explicit BoolTarget(const Cast& cast) : nan_code_(cast.modes.nan_code) {}

  JAXCAST_INLINE Word Encode(const Exact<Word>& x, Rounding, uint32_t) const {
    return Select<Word>(x.is_nan, nan_code_, x.significand != 0);
  }

 private:
  Word nan_code_;
};

template <class Word>
class IntegerTarget {
 public:
  explicit IntegerTarget(const Cast& cast)
      : max_(cast.target.max_code),
        min_magnitude_(cast.target.sign_bit()),
        code_mask_(cast.target.code_mask()),
        saturates_(cast.modes.overflow == Overflow::kWrap ? 0 : ~uint64_t{0}),
        nan_code_(cast.modes.nan_code) {}

  JAXCAST_INLINE Word Encode(const Exact<Word>& x, Rounding rounding, uint32_t noise) const {
    const Signed<Word> shift = Max<Signed<Word>>(x.exponent, 0);
    const Word steps = RoundOff(x.significand, shift - x.exponent, rounding, x.negative, noise);
    const Word limit = Select(x.negative, min_magnitude_, max_);
    const Word outside = -Word{static_cast<bool>((steps > ShiftRight(limit, shift)) | x.is_inf)};
    const Word wrapped = Select<Word>(x.is_inf, 0, ShiftLeft(steps, shift));
    const Word magnitude = wrapped ^ ((wrapped ^ limit) & outside & saturates_);
    return Select(x.is_nan, nan_code_, Select<Word>(x.negative, -magnitude, magnitude)) &
           code_mask_;
  }

 private:
  Word max_, min_magnitude_, code_mask_, saturates_, nan_code_;
};

template <class Word>
class FloatTarget {
 public:
  explicit FloatTarget(const Cast& cast)
      : mantissa_bits_(cast.target.mantissa_bits),
        min_exponent_(cast.target.min_exponent()),
        max_exponent_(cast.target.max_exponent()),
        lacks_zero_(!cast.target.has_zero()),
        lacks_sign_(!cast.target.is_signed()),
        sign_bit_(cast.target.sign_bit()),
        zero_sign_bit_(cast.target.kind == Kind::kFnuz ? 0 : sign_bit_),
        positive_limit_(cast.modes.positive_limit),
        negative_limit_(cast.modes.negative_limit),
        infinite_limit_(cast.modes.infinite_limit),
        below_(cast.modes.overflow == Overflow::kNonfinite ? infinite_limit_ : 0),
        infinitely_below_(cast.modes.overflow == Overflow::kSaturate ? 0 : infinite_limit_),
        nan_code_(cast.modes.nan_code) {}

  JAXCAST_INLINE Word Encode(const Exact<Word>& x, Rounding rounding, uint32_t noise) const {
    using Int = Signed<Word>;
    const bool is_zero = x.significand == 0;
    const Int binade = Max<Int>(x.exponent + TopBit(x.significand), min_exponent_);
    const Int drop = binade - mantissa_bits_ - x.exponent;
    const Word steps = RoundOff(ShiftLeft(x.significand, Max<Int>(-drop, 0)), Max<Int>(drop, 0),
                                rounding, x.negative, noise);

    // A carry out of the binade lands in the exponent field. Any binade past the last overflows.
    const Word binades = Min<Int>(binade, max_exponent_ + 1) - min_exponent_;
    Word code = Select<Word>(is_zero, 0, (binades << mantissa_bits_) + steps);
    code = Max(code, lacks_zero_) - lacks_zero_;  // no binade of subnormals to count first
    code = Min(code, Select(x.negative, negative_limit_, positive_limit_));
    code = Select(x.is_inf, infinite_limit_, code);
    code |= Select<Word>(x.negative, Select(code == 0, zero_sign_bit_, sign_bit_), 0);

    // Zero and the negatives lie below the range of a format that lacks them.
    const bool too_low = Select(is_zero, lacks_zero_, lacks_sign_ & Word{x.negative}) != 0;
    code = Select(too_low, Select(x.is_inf, infinitely_below_, below_), code);
    return Select(x.is_nan, nan_code_, code);
  }

 private:
  Signed<Word> mantissa_bits_, min_exponent_, max_exponent_;
  Word lacks_zero_, lacks_sign_, sign_bit_, zero_sign_bit_;
  Word positive_limit_, negative_limit_, infinite_limit_;
  Word below_, infinitely_below_, nan_code_;
};

// Any cast, with the kinds of its formats decided at run time.
template <class W>
class General {
 public:
  using Word = W;
  explicit General(const Cast& cast)
      : cast_(cast),
        from_integer_(cast.source),
        from_float_(cast.source),
        to_bool_(cast),
        to_integer_(cast),
        to_float_(cast) {}

  JAXCAST_INLINE Word operator()(Word code, uint32_t noise) const {
    const auto x = cast_.source.is_float() ? from_float_.Decode(code) : from_integer_.Decode(code);
    const Rounding rounding = cast_.modes.rounding;
    if (cast_.target.is_float()) return to_float_.Encode(x, rounding, noise);
    if (cast_.target.kind == Kind::kBool) return to_bool_.Encode(x, rounding, noise);
    return to_integer_.Encode(x, rounding, noise);
  }

 private:
  Cast cast_;
  IntegerSource<Word> from_integer_;
  FloatSource<Word> from_float_;
  BoolTarget<Word> to_bool_;
  IntegerTarget<Word> to_integer_;
  FloatTarget<Word> to_float_;
};

}  // namespace jaxcast
