// The operations of simd.h for AVX2, with FMA and F16C. simd_portable.h says what each does.
#pragma once

namespace jaxcast::cpu::avx2 {

template <class Vector>
__m128i FirstHalf(Vector x) {
  return _mm256_castsi256_si128(__m256i(x));
}
template <class Vector>
__m128i SecondHalf(Vector x) {
  return _mm256_extracti128_si256(__m256i(x), 1);
}

inline Pair<U16> Widen(U8 x) {
  return {U16(_mm256_cvtepu8_epi16(FirstHalf(x))), U16(_mm256_cvtepu8_epi16(SecondHalf(x)))};
}
inline Pair<U32> Widen(U16 x) {
  return {U32(_mm256_cvtepu16_epi32(FirstHalf(x))), U32(_mm256_cvtepu16_epi32(SecondHalf(x)))};
}

// The packing instructions work on each 16 bytes apart, and so interleave their operands.
inline U16 InOrder(U16 x) { return U16(_mm256_permute4x64_epi64(__m256i(x), 0b11'01'10'00)); }

inline U8 Narrow(U16 first, U16 second) {
  return U8(InOrder(U16(_mm256_packus_epi16(__m256i(first), __m256i(second)))));
}
inline U16 Narrow(U32 first, U32 second) {
  return InOrder(U16(_mm256_packus_epi32(__m256i(first), __m256i(second))));
}

inline Halves Split(Pair<U32> x) {
  constexpr int64_t kLow = 0x0D0C090805040100, kHigh = 0x0F0E0B0A07060302;  // lists of bytes
  const __m256i order = _mm256_set_epi64x(kHigh, kLow, kHigh, kLow);
  const __m256i first = _mm256_shuffle_epi8(__m256i(x[0]), order);
  const __m256i second = _mm256_shuffle_epi8(__m256i(x[1]), order);
  return {U16(_mm256_unpackhi_epi64(first, second)), U16(_mm256_unpacklo_epi64(first, second))};
}

inline I16 Saturate(I32 first, I32 second) {
  return I16(_mm256_packs_epi32(__m256i(first), __m256i(second)));
}

inline U16 Excess(U16 x, U16 floor) { return U16(_mm256_subs_epu16(__m256i(x), __m256i(floor))); }

inline bool Any(I16 mask) { return _mm256_movemask_epi8(__m256i(mask)) != 0; }

inline U32 ShiftLanesLeft(U32 x, U32 distance) {
  return U32(_mm256_sllv_epi32(__m256i(x), __m256i(distance)));
}
inline U32 ShiftLanesRight(U32 x, U32 distance) {
  return U32(_mm256_srlv_epi32(__m256i(x), __m256i(distance)));
}

// AVX2 has no such shift, so this multiplies by a power of two from a table.
inline U16 ShiftLanesLeft(U16 x, U16 distance) {
  const __m256i powers = _mm256_set1_epi64x(static_cast<int64_t>(0x8040201008040201));
  const U16 index = distance | 0x8000;  // a byte with its top bit set looks up zero
  return x * U16(_mm256_shuffle_epi8(powers, __m256i(index)));
}

inline F32 MultiplyAdd(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }

inline F32 Pick(const float* numbers, U32 index) {
  return _mm256_permutevar8x32_ps(Load<F32>(numbers), __m256i(index));
}

inline Pair<F32> FromFloat16(U16 codes) {
  return {F32(_mm256_cvtph_ps(FirstHalf(codes))), F32(_mm256_cvtph_ps(SecondHalf(codes)))};
}

inline U16 ToFloat16(F32 first, F32 second) {
  return U16(_mm256_set_m128i(_mm256_cvtps_ph(second, _MM_FROUND_TO_NEAREST_INT),
                              _mm256_cvtps_ph(first, _MM_FROUND_TO_NEAREST_INT)));
}

// AVX2 can look up only bytes in a table of sixteen, so each byte of a bfloat16 has a table.
class NibbleTable {
 public:
  explicit NibbleTable(const float* values) {
    for (size_t i = 0; i < kBytes; ++i) {
      const auto bits = BitCast<uint32_t>(values[i % 16]);
      low_bytes_[i] = static_cast<uint8_t>(bits >> 16);
      high_bytes_[i] = static_cast<uint8_t>(bits >> 24);
    }
  }

  template <class Use>
  void LookUp(U32 words, Use use) const {
    // Joining the two bytes moves them between lanes. This undoes that in advance.
    const __m128i order = _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
    const U16 bytes = U16(_mm256_shuffle_epi8(__m256i(words), _mm256_set_m128i(order, order)));
    JAXCAST_UNROLL
    for (int j = 0; j < 2; ++j) {
      const __m256i codes = __m256i((bytes >> (4 * j)) & 0x0F0F);
      const __m256i low = _mm256_shuffle_epi8(__m256i(low_bytes_), codes);
      const __m256i high = _mm256_shuffle_epi8(__m256i(high_bytes_), codes);
      const U32 first = U32(_mm256_unpacklo_epi8(low, high));
      use(j, F32(first << 16));
      use(j + 2, F32(first & 0xFFFF0000));
      const U32 second = U32(_mm256_unpackhi_epi8(low, high));
      use(j + 4, F32(second << 16));
      use(j + 6, F32(second & 0xFFFF0000));
    }
  }

 private:
  U8 low_bytes_{}, high_bytes_{};
};

}  // namespace jaxcast::cpu::avx2
