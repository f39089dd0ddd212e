// The operations of simd.h for AArch64's NEON. simd_portable.h says what each does.
#pragma once

namespace jaxcast::cpu::neon {

inline Pair<U16> Widen(U8 x) { return {vmovl_u8(vget_low_u8(x)), vmovl_high_u8(x)}; }
inline Pair<U32> Widen(U16 x) { return {vmovl_u16(vget_low_u16(x)), vmovl_high_u16(x)}; }

// The narrow lanes at even places are the low halves of the wide ones.
inline U8 Narrow(U16 first, U16 second) { return vuzp1q_u8(U8(first), U8(second)); }
inline U16 Narrow(U32 first, U32 second) { return vuzp1q_u16(U16(first), U16(second)); }

inline Halves Split(Pair<U32> x) { return {vuzp2q_u16(U16(x[0]), U16(x[1])), Narrow(x[0], x[1])}; }
inline U16 InOrder(U16 x) { return x; }

inline I16 Saturate(I32 first, I32 second) { return vqmovn_high_s32(vqmovn_s32(first), second); }

inline U16 Excess(U16 x, U16 floor) { return vqsubq_u16(x, floor); }

inline bool Any(I16 mask) { return vmaxvq_u32(U32(mask)) != 0; }

// The instruction reads only the distance's low byte, and shifts right if that is negative.
inline U32 ShiftLanesLeft(U32 x, U32 distance) {
  return vshlq_u32(x, I32(vminq_u32(distance, Splat<U32>(32))));
}
inline U32 ShiftLanesRight(U32 x, U32 distance) {
  return vshlq_u32(x, -I32(vminq_u32(distance, Splat<U32>(32))));
}

inline U16 ShiftLanesLeft(U16 x, U16 distance) { return vshlq_u16(x, I16(distance)); }

inline F32 MultiplyAdd(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }

// A table holds bytes, so each lane asks for the four bytes of its number.
inline F32 Pick(const float* numbers, U32 index) {
  return F32(vqtbl1q_u8(Load<U8>(numbers), U8(index * 0x04040404 + 0x03020100)));
}

// Neither convert flushes a subnormal float16, whatever FPCR.FZ and FPCR.FZ16 say. A subnormal
// float32 may be flushed, but it rounds to zero anyway.
inline Pair<F32> FromFloat16(U16 codes) {
  const float16x8_t halves = vreinterpretq_f16_u16(codes);
  return {vcvt_f32_f16(vget_low_f16(halves)), vcvt_high_f32_f16(halves)};
}

inline U16 ToFloat16(F32 first, F32 second) {
  return vreinterpretq_u16_f16(vcvt_high_f16_f32(vcvt_f16_f32(first), second));
}

// Each byte of a bfloat16 has a table of one register, which is the fastest size to look up.
class NibbleTable {
 public:
  explicit NibbleTable(const float* values) {
    for (size_t i = 0; i < 16; ++i) {
      const auto bits = BitCast<uint32_t>(values[i]);
      low_bytes_[i] = static_cast<uint8_t>(bits >> 16);
      high_bytes_[i] = static_cast<uint8_t>(bits >> 24);
    }
  }

  template <class Use>
  void LookUp(U32 words, Use use) const {
    JAXCAST_UNROLL
    for (int j = 0; j < 2; ++j) {
      const U8 codes = j == 0 ? U8(words) & 15 : U8(words) >> 4;
      const U8 low = vqtbl1q_u8(low_bytes_, codes), high = vqtbl1q_u8(high_bytes_, codes);
      // Two bfloat16 values in each lane: those of its even bytes, and those of its odd ones.
      const U32 even = U32(vtrn1q_u8(low, high)), odd = U32(vtrn2q_u8(low, high));
      use(j, F32(even << 16));
      use(j + 2, F32(odd << 16));
      use(j + 4, F32(even & 0xFFFF0000));
      use(j + 6, F32(odd & 0xFFFF0000));
    }
  }

 private:
  U8 low_bytes_{}, high_bytes_{};
};

}  // namespace jaxcast::cpu::neon
