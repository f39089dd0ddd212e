// Rounds decoded weights to 16 bits, for a program that would have done so to dequantized ones.
#pragma once

#include "cpu/weights.h"

namespace jaxcast::cpu::JAXCAST_SET {

// A vector of weights for each of some rows or inputs. The spare one keeps neighbouring columns in
// different sets of the cache.
using TileColumn = F32[kTileDepth + 1];

inline F32 NearestBfloat16(F32 x) {
  const U32 bits = U32(x);
  return x == x ? F32((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000) : x;
}

inline F32 NearestFloat16(F32 x) { return FromFloat16(ToFloat16(x, x))[0]; }

template <size_t kRun>
class WeightRounder {
 public:
  // The decoded values are yet to be multiplied by `factor`.
  WeightRounder(const Region& region, float factor)
      : region_(region), rounding_(region.product.shape.rounding), factor_(factor) {}

  // By which the sums are then yet to be multiplied.
  float last_factor() const { return rounding_ == kMayStayExact ? factor_ : 1; }

  // `values[j][i]` is vector j of a step of row `top + i`.
  void Round(uint64_t top, uint64_t count, uint64_t step, TileColumn* values) const {
    if (rounding_ == kToBfloat16 || rounding_ == kToFloat32ThenBfloat16) {
      RoundWith<NearestBfloat16>(0x1.FEp127f, top, count, step, values);
    } else if (rounding_ != kMayStayExact) {
      RoundWith<NearestFloat16>(65504, top, count, step, values);
    }
  }

 private:
  template <F32 (*kNearest)(F32)>
  JAXCAST_LOOP void RoundWith(float largest, uint64_t top, uint64_t count, uint64_t step,
                              TileColumn* __restrict values) const {
    const Product& p = region_.product;
    const bool is_first = rounding_ == kToBfloat16 || rounding_ == kToFloat16;
    const bool may_be_inexact = p.tensor_scales || p.scale.bits > 16;
    const F32 limit = Splat<F32>(is_first ? largest : INFINITY), factor = Splat<F32>(factor_);
    for (size_t j = 0; j < kRun; ++j) {
      for (uint64_t i = 0; i < count; ++i) {
        F32 x = values[j][i] * factor;
        // Rounding to float32 may have made a tie of what was none.
        if (is_first && may_be_inexact &&
            Any(I16(U32(kNearest(x * (1 + 0x1p-23f))) != U32(kNearest(x * (1 - 0x1p-23f)))))) {
          x = RoundedToOdd(top + i, region_.left + step * kRun * kLanes + j);
        }
        values[j][i] = kNearest(x > limit ? limit : x < -limit ? -limit : x);
      }
    }
  }

  // A vector's exact values, as float32 values that round as they do.
  __attribute__((noinline)) F32 RoundedToOdd(uint64_t row, uint64_t column) const {
    F32 result{};
    for (size_t lane = 0; row < region_.bottom && lane < kLanes; ++lane, column += kRun) {
      if (column >= region_.right) break;
      constexpr uint64_t kDropped = (uint64_t{1} << 29) - 1;  // of a double's bits
      const uint64_t bits = BitCast<uint64_t>(region_.ExactValue(row, column));
      result[lane] =
          Saturated(BitCast<double>((bits | ((bits & kDropped) + kDropped)) & ~kDropped));
    }
    return result;
  }

  const Region& region_;
  const uint64_t rounding_;
  const float factor_;
};

}  // namespace jaxcast::cpu::JAXCAST_SET
