// The operations of simd.h for any little-endian processor.
#pragma once

namespace jaxcast::cpu::portable {

using WideU16 = uint16_t __attribute__((vector_size(2 * kBytes)));
using WideU32 = uint32_t __attribute__((vector_size(2 * kBytes)));

// Extends each lane with zeros, and keeps the order.
inline Pair<U16> Widen(U8 x) {
  const WideU16 wide = __builtin_convertvector(x, WideU16);
  return Load<Pair<U16>>(&wide);
}
inline Pair<U32> Widen(U16 x) {
  const WideU32 wide = __builtin_convertvector(x, WideU32);
  return Load<Pair<U32>>(&wide);
}

// The reverse of Widen. Each value must fit in the narrow lane.
inline U8 Narrow(U16 first, U16 second) {
  const U16 both[] = {first, second};
  WideU16 wide;
  memcpy(&wide, both, sizeof(wide));
  return __builtin_convertvector(wide, U8);
}
inline U16 Narrow(U32 first, U32 second) {
  const U32 both[] = {first, second};
  WideU32 wide;
  memcpy(&wide, both, sizeof(wide));
  return __builtin_convertvector(wide, U16);
}

// Split may leave the lanes in any order that InOrder undoes.
inline Halves Split(Pair<U32> x) {
  return {Narrow(x[0] >> 16, x[1] >> 16), Narrow(x[0] & 0xFFFF, x[1] & 0xFFFF)};
}
inline U16 InOrder(U16 x) { return x; }

// Narrows each value to the nearest that fits, and leaves the lanes in Split's order.
inline I16 Saturate(I32 first, I32 second) {
  const auto limit = [](I32 x) {
    return U32(Min(Max(x, Splat<I32>(INT16_MIN)), Splat<I32>(INT16_MAX))) & 0xFFFF;
  };
  return I16(Narrow(limit(first), limit(second)));
}

// The difference, or 0 if that would be negative.
inline U16 Excess(U16 x, U16 floor) { return Max(x, floor) - floor; }

// Whether any lane of a comparison's result is true.
inline bool Any(I16 mask) {
  const auto words = BitCast<std::array<uint64_t, 2>>(mask);
  return words[0] | words[1];
}

// Shifts that give zero for any distance outside the lane, negative ones included.
inline U32 ShiftLanesLeft(U32 x, U32 distance) {
  return (x << (distance & 31)) & U32(distance < 32);
}
inline U32 ShiftLanesRight(U32 x, U32 distance) {
  return (x >> (distance & 31)) & U32(distance < 32);
}

// The distance is from 0 to 7.
inline U16 ShiftLanesLeft(U16 x, U16 distance) { return x << distance; }

inline F32 MultiplyAdd(F32 a, F32 b, F32 c) { return a * b + c; }

// Each lane takes one of the `kLanes` numbers that start at `numbers`.
inline F32 Pick(const float* numbers, U32 index) {
  return F32{numbers[index[0]], numbers[index[1]], numbers[index[2]], numbers[index[3]]};
}

// Widens float16 codes exactly.
inline Pair<F32> FromFloat16(U16 codes) {
  const auto convert = [](U32 code) {
    const U32 magnitude = code & 0x7FFF;
    const U32 normal = (magnitude << 13) + ((127 - 15) << 23);
    const U32 subnormal = U32(ToFloat(I32(magnitude)) * 0x1p-24f);
    const U32 nonfinite = U32(I32(magnitude) >= 0x7C00) & 0x7F800000;
    return F32((I32(magnitude) < 0x400 ? subnormal : normal) | nonfinite | (code >> 15 << 31));
  };
  const auto [first, second] = Widen(codes);
  return {convert(first), convert(second)};
}

// Narrows to float16 codes as IEEE 754 does by default: to nearest even, and on to infinity.
inline U16 ToFloat16(F32 first, F32 second) {
  const auto convert = [](U32 bits) {
    const I32 magnitude = I32(bits & 0x7FFFFFFF);
    const I32 limited = Min(magnitude, Splat<I32>((127 + 16) << 23));
    const I32 normal = (limited - ((127 - 15) << 23) + 0xFFF + ((limited >> 13) & 1)) >> 13;
    // Beside 0.5, the last bit of a float32 weighs as much as float16's smallest step.
    const I32 subnormal = I32(F32(limited) + 0.5f) - BitCast<int32_t>(0.5f);
    const I32 quiet = (magnitude > 0x7F800000) & 0x200;
    return U32((limited < ((127 - 14) << 23) ? subnormal : normal) | quiet) | (bits >> 31 << 15);
  };
  return Narrow(convert(U32(first)), convert(U32(second)));
}

// The values of the sixteen 4-bit codes. bfloat16 must hold each of them.
class NibbleTable {
 public:
  explicit NibbleTable(const float* values) { memcpy(values_, values, sizeof(values_)); }

  // Calls `use(j, values)` with the values of each lane's nibble j, for j from 0 to 7.
  template <class Use>
  void LookUp(U32 words, Use use) const {
    JAXCAST_UNROLL
    for (int j = 0; j < 8; ++j) use(j, Pick(values_, (words >> (4 * j)) & 15));
  }

 private:
  float values_[16];
};

}  // namespace jaxcast::cpu::portable
