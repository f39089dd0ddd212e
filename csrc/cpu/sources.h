// Readers that widen a batch of elements to float32, exactly. A batch is as many elements as a
// vector has bytes.
#pragma once

#include "cpu/simd.h"

namespace jaxcast::cpu::JAXCAST_SET {

using Batch = std::array<U32, 4>;  // the bits of float32 values

inline Batch Join(Pair<F32> first, Pair<F32> second) {
  return {U32(first[0]), U32(first[1]), U32(second[0]), U32(second[1])};
}

inline bool IsFloat32(const Format& f) { return f.is_float32_prefix() && f.bits == 32; }
inline bool IsBfloat16(const Format& f) { return f.is_float32_prefix() && f.bits == 16; }
inline bool IsFloat16(const Format& f) { return f.is_float() && f.bits == 16 && f.bias == 15; }

// A batch of codes of 4 bits or of a byte, each in a byte.
inline U8 LoadCodes(const uint8_t* in, uint64_t bits) {
  if (bits > 4) return Load<U8>(in);
  U8 packed{};
  memcpy(&packed, in, kBytes / 2);
  const U16 pairs = Widen(packed)[0];
  return U8((pairs | pairs << 4) & 0x0F0F);
}

struct Float32Source {
  static constexpr int kBits = 32;

  Batch Read(const uint8_t* in) const {
    return {Load<U32>(in), Load<U32>(in + kBytes), Load<U32>(in + 2 * kBytes),
            Load<U32>(in + 3 * kBytes)};
  }
};

struct Bfloat16Source {
  static constexpr int kBits = 16;

  Batch Read(const uint8_t* in) const {
    const auto first = Widen(Load<U16>(in)), second = Widen(Load<U16>(in + kBytes));
    return {first[0] << 16, first[1] << 16, second[0] << 16, second[1] << 16};
  }
};

struct Float16Source {
  Batch Read(const uint8_t* in) const {
    return Join(FromFloat16(Load<U16>(in)), FromFloat16(Load<U16>(in + kBytes)));
  }
};

// A float of up to 8 bits is a float16 with its fields moved, times a power of two. That holds for
// its subnormals too, which the hardware then widens without flushing them.
class AsFloat16 {
 public:
  static bool Applies(const Format& f) {
    const bool stays_finite = f.max_code >> f.mantissa_bits < 31;
    return f.is_float() && f.is_signed() && f.bits <= 8 && stays_finite;
  }

  explicit AsFloat16(const Format& f)
      : gap_(6 - static_cast<int>(f.bits - f.mantissa_bits)),
        mask_(Splat<U16>(0x8000 | (f.sign_bit() - 1) << (10 - f.mantissa_bits))),
        factor_(BitCast<float>(static_cast<uint32_t>(127 + 15 - f.bias) << 23)) {}

  // Each lane holds a finite code at its top. The bits below that are ignored.
  U16 operator()(U16 codes) const { return U16(I16(codes) >> gap_) & mask_; }
  float factor() const { return factor_; }

 private:
  int gap_;  // between float16's sign and the code's exponent field
  U16 mask_;
  float factor_;
};

class SmallFloatSource {
 public:
  static bool Applies(const Format& f) { return AsFloat16::Applies(f); }

  explicit SmallFloatSource(const Format& f)
      : as_float16_(f),
        bits_(f.bits),
        is_fnuz_(f.kind == Kind::kFnuz),
        last_number_(Splat<I16>((f.max_code + (f.kind == Kind::kIeee)) << (16 - f.bits))),
        last_finite_(Splat<I16>(f.max_code << (16 - f.bits))) {}

  Batch Read(const uint8_t* in) const {
    const auto [first, second] = Widen(LoadCodes(in, bits_));
    return Join(Convert(first << (16 - bits_)), Convert(second << (16 - bits_)));
  }

 private:
  Pair<F32> Convert(U16 codes) const {
    const I16 magnitude = I16(codes & 0x7FFF);
    const I16 is_nan = is_fnuz_ ? codes == 0x8000 : magnitude > last_number_;
    U16 halves = as_float16_(codes);
    if (Any(is_nan | (magnitude > last_finite_))) {
      halves = magnitude > last_finite_ ? (codes & 0x8000) | 0x7C00 : halves;
      halves |= U16(is_nan) & 0x7E00;
    }
    const auto [first, second] = FromFloat16(halves);
    return {first * as_float16_.factor(), second * as_float16_.factor()};
  }

  AsFloat16 as_float16_;
  int bits_;
  bool is_fnuz_;
  I16 last_number_, last_finite_;  // at the top of a lane, like the codes
};

// float8_e8m0fnu is float32's exponent field, but for its two ends.
struct PowerOfTwoSource {
  static bool Applies(const Format& f) { return f.is_float() && f.mantissa_bits == 0; }

  Batch Read(const uint8_t* in) const {
    const auto convert = [](U16 codes) {
      const auto [first, second] =
          Widen((codes << 7) | (U16((codes == 0) | (codes == 255)) & 0x40));
      return Pair<F32>{F32(first << 16), F32(second << 16)};
    };
    const auto [first, second] = Widen(Load<U8>(in));
    return Join(convert(first), convert(second));
  }
};

class SmallIntegerSource {
 public:
  static bool Applies(const Format& f) {
    return (f.kind == Kind::kSigned || f.kind == Kind::kUnsigned) && (f.bits == 4 || f.bits == 8);
  }

  explicit SmallIntegerSource(const Format& f) : bits_(f.bits), sign_bit_(f.sign_bit()) {}

  Batch Read(const uint8_t* in) const {
    const auto convert = [&](U16 raised) {
      const auto [first, second] = Widen(raised);
      return Pair<F32>{ToFloat(I32(first) - sign_bit_), ToFloat(I32(second) - sign_bit_)};
    };
    // Flipping the sign bit adds its weight, which makes every value positive.
    const auto [first, second] = Widen(LoadCodes(in, bits_) ^ Splat<U8>(sign_bit_));
    return Join(convert(first), convert(second));
  }

 private:
  int bits_, sign_bit_;
};

// Calls `run` with the reader of this format, if there is one.
template <class Run>
bool WithSource(const Format& f, Run&& run) {
  if (IsFloat32(f)) return run(Float32Source{}), true;
  if (IsBfloat16(f)) return run(Bfloat16Source{}), true;
  if (IsFloat16(f)) return run(Float16Source{}), true;
  if (SmallFloatSource::Applies(f)) return run(SmallFloatSource(f)), true;
  if (PowerOfTwoSource::Applies(f)) return run(PowerOfTwoSource{}), true;
  if (SmallIntegerSource::Applies(f)) return run(SmallIntegerSource(f)), true;
  return false;
}

// Writes `count` elements as float32, and up to a batch of other values after them. Their format
// must have a reader. It reads no byte past the elements.
void WidenToFloat32(const Format& format, const uint8_t* in, uint64_t count, void* out);

}  // namespace jaxcast::cpu::JAXCAST_SET
