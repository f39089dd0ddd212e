// The operations of simd.h for AVX-512 F, BW, DQ and VL. simd_portable.h says what each does.
#pragma once

namespace jaxcast::cpu::avx512 {

template <class Vector>
__m256i FirstHalf(Vector x) {
  return _mm512_castsi512_si256(__m512i(x));
}
template <class Vector>
__m256i SecondHalf(Vector x) {
  return _mm512_extracti64x4_epi64(__m512i(x), 1);
}

// SIMDe, on which the tests run this file, can extend bytes only by their sign.
inline Pair<U16> Widen(U8 x) {
  return {U16(_mm512_cvtepi8_epi16(FirstHalf(x))) & 0xFF,
          U16(_mm512_cvtepi8_epi16(SecondHalf(x))) & 0xFF};
}
inline Pair<U32> Widen(U16 x) {
  return {U32(_mm512_cvtepu16_epi32(FirstHalf(x))), U32(_mm512_cvtepu16_epi32(SecondHalf(x)))};
}

// The packing instructions work on each 16 bytes apart, and so interleave their operands.
inline U16 InOrder(U16 x) {
  return U16(_mm512_permutexvar_epi64(_mm512_set_epi64(7, 5, 3, 1, 6, 4, 2, 0), __m512i(x)));
}

inline U8 Narrow(U16 first, U16 second) {
  return U8(InOrder(U16(_mm512_packus_epi16(__m512i(first), __m512i(second)))));
}
inline U16 Narrow(U32 first, U32 second) {
  return InOrder(U16(_mm512_packus_epi32(__m512i(first), __m512i(second))));
}

inline Halves Split(Pair<U32> x) {
  constexpr int64_t kLow = 0x0D0C090805040100, kHigh = 0x0F0E0B0A07060302;  // lists of bytes
  const __m512i order = _mm512_set4_epi64(kHigh, kLow, kHigh, kLow);
  const __m512i first = _mm512_shuffle_epi8(__m512i(x[0]), order);
  const __m512i second = _mm512_shuffle_epi8(__m512i(x[1]), order);
  return {U16(_mm512_unpackhi_epi64(first, second)), U16(_mm512_unpacklo_epi64(first, second))};
}

inline I16 Saturate(I32 first, I32 second) {
  return I16(_mm512_packs_epi32(__m512i(first), __m512i(second)));
}

inline U16 Excess(U16 x, U16 floor) { return U16(_mm512_subs_epu16(__m512i(x), __m512i(floor))); }

inline bool Any(I16 mask) { return _mm512_movepi16_mask(__m512i(mask)) != 0; }

inline U32 ShiftLanesLeft(U32 x, U32 distance) {
  return U32(_mm512_sllv_epi32(__m512i(x), __m512i(distance)));
}
inline U32 ShiftLanesRight(U32 x, U32 distance) {
  return U32(_mm512_srlv_epi32(__m512i(x), __m512i(distance)));
}

inline U16 ShiftLanesLeft(U16 x, U16 distance) { return x << distance; }

inline F32 MultiplyAdd(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }

inline F32 Pick(const float* numbers, U32 index) {
  return _mm512_permutexvar_ps(__m512i(index), Load<F32>(numbers));
}

inline Pair<F32> FromFloat16(U16 codes) {
  return {F32(_mm512_cvtph_ps(FirstHalf(codes))), F32(_mm512_cvtph_ps(SecondHalf(codes)))};
}

// SIMDe lacks the form of this instruction that takes a whole vector.
inline U16 ToFloat16(F32 first, F32 second) {
  const auto convert = [](F32 x) {
    return _mm256_set_m128i(_mm256_cvtps_ph(__m256(SecondHalf(x)), _MM_FROUND_TO_NEAREST_INT),
                            _mm256_cvtps_ph(__m256(FirstHalf(x)), _MM_FROUND_TO_NEAREST_INT));
  };
  return U16(_mm512_inserti64x4(_mm512_castsi256_si512(convert(first)), convert(second), 1));
}

class NibbleTable {
 public:
  explicit NibbleTable(const float* values) : values_(Load<F32>(values)) {}

  template <class Use>
  void LookUp(U32 words, Use use) const {
    // The instruction reads only the low four bits of each index.
    JAXCAST_UNROLL
    for (int j = 0; j < 8; ++j)
      use(j, F32(_mm512_permutexvar_ps(__m512i(words >> (4 * j)), values_)));
  }

 private:
  F32 values_;
};

}  // namespace jaxcast::cpu::avx512
