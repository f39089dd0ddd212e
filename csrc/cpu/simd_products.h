// The operations on vectors that only the products need. The portable ones, last, say what each
// does.
#pragma once

#include "cpu/simd.h"

namespace jaxcast::cpu::JAXCAST_SET {

#if defined(JAXCAST_AVX512)

constexpr size_t kRegisters = 32;
constexpr bool kDotTakesSignedWeights = false;

template <class Address>
U32 LoadQuads(Address address) {
  __m512i x = _mm512_castsi128_si512(Load<__m128i>(address(0)));
  x = _mm512_inserti32x4(x, Load<__m128i>(address(1)), 1);
  x = _mm512_inserti32x4(x, Load<__m128i>(address(2)), 2);
  return U32(_mm512_inserti32x4(x, Load<__m128i>(address(3)), 3));
}

inline Pair<U32> ZipQuads(U32 a, U32 b) {
  return {U32(_mm512_unpacklo_epi32(__m512i(a), __m512i(b))),
          U32(_mm512_unpackhi_epi32(__m512i(a), __m512i(b)))};
}

inline U32 LookUpBytes(U8 table, U32 codes) {
  return U32(_mm512_shuffle_epi8(__m512i(table), __m512i(codes)));
}

// This needs VNNI. It is assembly so that the compiler cannot use VNNI anywhere else.
template <bool kSmall>
I32 DotBytes(I32 sums, U32 weights, U32 x) {
#ifdef __AVX512F__
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));
  return sums;
#else  // The tests emulate the instructions.
  return I32(_mm512_dpbusd_epi32(__m512i(sums), __m512i(weights), __m512i(x)));
#endif
}

#elif defined(JAXCAST_AVX2)

constexpr size_t kRegisters = 16;
constexpr bool kDotTakesSignedWeights = true;
constexpr uint64_t kLargestSmallDot = 2 * INT16_MAX;

template <class Address>
U32 LoadQuads(Address address) {
  return U32(_mm256_set_m128i(Load<__m128i>(address(1)), Load<__m128i>(address(0))));
}

inline Pair<U32> ZipQuads(U32 a, U32 b) {
  return {U32(_mm256_unpacklo_epi32(__m256i(a), __m256i(b))),
          U32(_mm256_unpackhi_epi32(__m256i(a), __m256i(b)))};
}

inline U32 LookUpBytes(U8 table, U32 codes) {
  return U32(_mm256_shuffle_epi8(__m256i(table), __m256i(codes)));
}

// The instruction takes unsigned bytes first, and sums pairs in 16 bits. Small sums stay in those.
template <bool kSmall>
I32 DotBytes(I32 sums, U32 weights, U32 x) {
  const __m256i a = __m256i(weights), b = __m256i(x);
  if (kSmall) return I32(I16(sums) + I16(_mm256_maddubs_epi16(a, b)));
  const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(a), _mm256_sign_epi8(b, a));
  return sums + I32(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
}

template <bool kSmall>
I32 FinishDot(I32 sums) {
  return kSmall ? I32(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(1))) : sums;
}

#elif defined(JAXCAST_NEON)

constexpr size_t kRegisters = 32;
constexpr bool kDotTakesSignedWeights = true;

template <class Address>
U32 LoadQuads(Address address) {
  return Load<U32>(address(0));
}

inline Pair<U32> ZipQuads(U32 a, U32 b) { return {vzip1q_u32(a, b), vzip2q_u32(a, b)}; }

inline U32 LookUpBytes(U8 table, U32 codes) { return U32(vqtbl1q_u8(table, U8(codes))); }

template <bool kSmall>
I32 DotBytes(I32 sums, U32 weights, U32 x) {
  return vdotq_s32(sums, int8x16_t(weights), int8x16_t(x));
}

#else

constexpr size_t kRegisters = 16;
constexpr bool kDotTakesSignedWeights = true;

// A quad is four lanes. Quad i of the result is the 16 bytes at `address(i)`.
template <class Address>
U32 LoadQuads(Address address) {
  return Load<U32>(address(0));
}

// Within each quad, takes lanes from the two in turn.
inline Pair<U32> ZipQuads(U32 a, U32 b) {
  return {U32{a[0], b[0], a[1], b[1]}, U32{a[2], b[2], a[3], b[3]}};
}

// Each byte, which is below 16, picks one from the same quad of the table.
inline U32 LookUpBytes(U8 table, U32 codes) {
  U8 bytes = U8(codes);
  for (size_t i = 0; i < kBytes; ++i) bytes[i] = table[bytes[i]];
  return U32(bytes);
}

// Adds to each lane the products of its four bytes, exactly. If `kSmall`, the weights are from 0 to
// 127. If not, no byte of `x` is -128. The sums start at zero, and go through `FinishDot`.
template <bool kSmall>
I32 DotBytes(I32 sums, U32 weights, U32 x) {
  const auto even = [](U32 bytes) { return I16(U16(bytes) << 8) >> 8; };
  const auto odd = [](U32 bytes) { return I16(bytes) >> 8; };
  const auto pairs = [](I16 terms) { return (I32(U32(terms) << 16) >> 16) + (I32(terms) >> 16); };
  return sums + pairs(even(weights) * even(x)) + pairs(odd(weights) * odd(x));
}

#endif

#ifndef JAXCAST_AVX2
// With small weights, a lane's count of terms times the largest term must stay within this.
constexpr uint64_t kLargestSmallDot = INT32_MAX;

template <bool kSmall>
I32 FinishDot(I32 sums) {
  return sums;
}
#endif

// Reads four words at `address(lane)` for each lane. Vector j has word j of each.
template <class Address>
std::array<U32, 4> LoadTransposed(Address address) {
  const auto load = [&](int i) {
    return LoadQuads([&](int quad) { return address(4 * quad + i); });
  };
  const auto [a, b] = ZipQuads(load(0), load(2));
  const auto [c, d] = ZipQuads(load(1), load(3));
  const auto [first, second] = ZipQuads(a, c);
  const auto [third, fourth] = ZipQuads(b, d);
  return {first, second, third, fourth};
}

}  // namespace jaxcast::cpu::JAXCAST_SET
