// Decoders, which turn one vector of a weight's bytes into float32 vectors, in registers.
//
// Each 32-bit lane holds a run of `kRun` neighbouring elements. `Decode(words, use)` calls
// `use(j, values)` with element j of every run. Nothing is put back in order, because a sum does
// not mind. The values are yet to be multiplied by `factor()`, and `offset()` is yet to be added.
#pragma once

#include <cmath>
#include <limits>

#include "core/convert.h"
#include "cpu/sources.h"

namespace jaxcast::cpu::JAXCAST_SET {

// The value of one code. It is built from integers, so a subnormal is not flushed.
inline double ValueOf(const Format& format, uint32_t code) {
  const auto x = format.is_float() ? FloatSource<uint32_t>(format).Decode(code)
                                   : IntegerSource<uint32_t>(format).Decode(code);
  if (x.is_nan) return std::numeric_limits<double>::quiet_NaN();
  const double power = BitCast<double>(static_cast<uint64_t>(1023 + x.exponent) << 52);
  const double magnitude =
      x.is_inf ? std::numeric_limits<double>::infinity() : x.significand * power;
  return x.negative ? -magnitude : magnitude;
}

// The value of element `index` of an array.
inline double ValueAt(const Format& format, const uint8_t* array, uint64_t index) {
  if (format.bits == 4) return ValueOf(format, (array[index / 2] >> (index % 2 * 4)) & 15);
  if (format.bits <= 8) return ValueOf(format, array[index] & format.code_mask());
  if (format.bits == 16) return ValueOf(format, Load<uint16_t>(array + 2 * index));
  return ValueOf(format, Load<uint32_t>(array + 4 * index));
}

class NibbleDecoder {
 public:
  static constexpr size_t kRun = 8;
  static constexpr bool kGivesIntegers = false;

  explicit NibbleDecoder(const Format& f) : table_(Values(f).data()) {}

  template <class Use>
  void Decode(U32 words, Use use) {
    table_.LookUp(words, use);
  }
  float factor() const { return 1; }
  float offset() const { return 0; }
  bool saw_nonfinite() const { return false; }

 private:
  static std::array<float, 16> Values(const Format& f) {
    std::array<float, 16> values;
    for (uint32_t code = 0; code < 16; ++code) values[code] = static_cast<float>(ValueOf(f, code));
    return values;
  }

  NibbleTable table_;
};

// An unsigned byte with its top bit flipped is a signed one that is 128 less.
class IntegerByteDecoder {
 public:
  static constexpr size_t kRun = 4;
  static constexpr bool kGivesIntegers = false;

  explicit IntegerByteDecoder(const Format& f)
      : flip_(Splat<U32>(f.is_signed() ? 0 : 0x80808080)) {}

  template <class Use>
  void Decode(U32 words, Use use) {
    words ^= flip_;
    JAXCAST_UNROLL
    for (int j = 0; j < 4; ++j) use(j, ToFloat(I32(words << (24 - 8 * j)) >> 24));
  }
  float factor() const { return 1; }
  float offset() const { return flip_[0] ? 128 : 0; }
  bool saw_nonfinite() const { return false; }

 private:
  U32 flip_;
};

// NaN and infinity decode wrongly. They are rare, so this only notes that it has met one.
class FloatByteDecoder {
 public:
  static constexpr size_t kRun = 4;
  static constexpr bool kGivesIntegers = false;

  // `flip_` and `keep_` make the codes that are not finite the highest ones.
  explicit FloatByteDecoder(const Format& f)
      : as_float16_(f),
        spare_bits_(8 - f.bits),
        flip_(Splat<U8>(f.kind == Kind::kFnuz ? 0x7F : 0)),
        keep_(Splat<U8>(f.kind == Kind::kFnuz ? 0xFF : f.sign_bit() - 1)),
        last_finite_(f.kind == Kind::kFnuz ? 0xFE : f.max_code) {}

  template <class Use>
  void Decode(U32 words, Use use) {
    highest_ = Max(highest_, (U8(words) ^ flip_) & keep_);
    const U16 pairs = Narrow(words & 0xFFFF, words >> 16) << spare_bits_;
    JAXCAST_UNROLL
    for (int j = 0; j < 2; ++j) {
      const auto [early, late] = FromFloat16(as_float16_(pairs << (8 - 8 * j)));
      use(j, early);
      use(j + 2, late);
    }
  }
  float factor() const { return as_float16_.factor(); }
  float offset() const { return 0; }
  bool saw_nonfinite() const { return Any(I16(highest_ > last_finite_)); }

 private:
  AsFloat16 as_float16_;
  int spare_bits_;
  U8 flip_, keep_, highest_{};
  uint8_t last_finite_;
};

}  // namespace jaxcast::cpu::JAXCAST_SET
