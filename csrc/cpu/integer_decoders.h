// Decoders, which turn a vector of a weight's words into the bytes that `DotBytes` takes.
//
// A value is `(byte + offset()) * factor()`. A lane can sum `most_terms()` products exactly.
#pragma once

#include "cpu/simd_products.h"
#include "cpu/weights.h"

namespace jaxcast::cpu::JAXCAST_SET::integers {

class BytesOfNibbles {
 public:
  static constexpr size_t kRun = 8;
  static constexpr bool kGivesIntegers = true;

  // The values of a 4-bit float are whole numbers of halves.
  explicit BytesOfNibbles(const Format& f) : factor_(f.is_float() ? 0.5f : 1) {
    float values[16];
    for (uint32_t code = 0; code < 16; ++code) values[code] = ValueOf(f, code) / factor_;
    offset_ = *std::min_element(values, values + 16);
    largest_ = static_cast<uint64_t>(*std::max_element(values, values + 16) - offset_);
    for (size_t i = 0; i < kBytes; ++i) table_[i] = static_cast<uint8_t>(values[i % 16] - offset_);
  }

  // The even elements of each word, and then the odd ones.
  Pair<U32> operator()(U32 words) const {
    return {LookUpBytes(table_, words & 0x0F0F0F0F), LookUpBytes(table_, words >> 4 & 0x0F0F0F0F)};
  }
  float factor() const { return factor_; }
  float offset() const { return offset_; }
  uint64_t most_terms() const { return kLargestSmallDot / (128 * largest_); }

 private:
  U8 table_{};
  float factor_, offset_;
  uint64_t largest_;
};

class BytesOfBytes {
 public:
  static constexpr size_t kRun = 4;
  static constexpr bool kGivesIntegers = true;

  explicit BytesOfBytes(const Format& f)
      : flip_(Splat<U32>(f.is_signed() == kDotTakesSignedWeights ? 0 : 0x80808080)) {}

  std::array<U32, 1> operator()(U32 words) const { return {words ^ flip_}; }
  float factor() const { return 1; }
  float offset() const { return !flip_[0] ? 0 : kDotTakesSignedWeights ? 128 : -128; }
  uint64_t most_terms() const { return INT32_MAX / (128 * 255); }

 private:
  U32 flip_;
};

}  // namespace jaxcast::cpu::JAXCAST_SET::integers
