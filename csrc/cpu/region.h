// A part of a narrow matrix, and the exact value of each of its elements.
#pragma once

#include "cpu/decoders.h"
#include "cpu/sets.h"

namespace jaxcast::cpu::JAXCAST_SET {

constexpr Format kFloat32{Kind::kIeee, 32, 23, 127, 0x7F7FFFFF};

// Whether a scale lies outside 2^±kExponent. NaN does not: it reaches the sums by itself.
template <int kExponent>
bool IsBeyond(float scale) {
  const int32_t magnitude = BitCast<int32_t>(scale) & 0x7FFFFFFF;
  const bool is_tiny = (magnitude > 0) & (magnitude < ((127 - kExponent) << 23));
  return is_tiny | ((magnitude > ((127 + kExponent) << 23)) & (magnitude <= 0x7F800000));
}

// The rule of `dequantize`: the exact product, and then that rounded once.
inline double Scaled(double steps, double scale) {
  return std::isfinite(scale) ? steps * scale : NAN;
}
inline float Saturated(double value) {
  constexpr double kLargest = std::numeric_limits<float>::max();
  return static_cast<float>(std::clamp(value, -kLargest, kLargest));
}

// The part of one matrix that a task works on. Its first column starts a step.
struct Region {
  const Product& product;
  uint64_t matrix, top, bottom, left, right;

  uint64_t ElementIndex(uint64_t row, uint64_t column) const {
    return (matrix * product.shape.height + row) * product.shape.width + column;
  }
  uint64_t BlockIndex(uint64_t block_row, uint64_t block_column) const {
    const ProductShape& s = product.shape;
    const uint64_t above = matrix / s.block_matrices * DivideUp(s.height, s.block_height);
    return (above + block_row) * DivideUp(s.width, s.block_width) + block_column;
  }
  uint64_t first_block() const { return left / product.shape.block_width; }
  uint64_t blocks_across() const {
    return DivideUp(right, product.shape.block_width) - first_block();
  }

  double tensor_scale() const {
    const uint64_t sharing = product.shape.tensor_scale_matrices;
    return sharing ? ValueAt(kFloat32, product.tensor_scales, matrix / sharing) : 1;
  }

  __attribute__((noinline)) double ExactValue(uint64_t row, uint64_t column) const {
    const Product& p = product;
    const uint64_t block = BlockIndex(row / p.shape.block_height, column / p.shape.block_width);
    const double zero_point = p.zero_points ? ValueAt(p.element, p.zero_points, block) : 0;
    return Scaled(ValueAt(p.element, p.elements, ElementIndex(row, column)) - zero_point,
                  ValueAt(p.scale, p.scales, block) * tensor_scale());
  }
};

}  // namespace jaxcast::cpu::JAXCAST_SET
