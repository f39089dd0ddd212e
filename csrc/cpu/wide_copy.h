// Writes out the weights' values in float32, for an operation that no kernel here takes.
#pragma once

#include "cpu/float_tiles.h"

namespace jaxcast::cpu::JAXCAST_SET {

// `out` is the start of the region's matrix. The region has whole rows.
template <class Weights>
bool WriteWeights(Weights& weights, const Region& region, float* out) {
  constexpr uint64_t kRun = Weights::kRun, kStep = kRun * kLanes;
  const uint64_t width = region.right, count = region.bottom - region.top;
  typename Weights::Row rows[kPanelRows];
  if (!weights.Prepare(region.top, region.bottom, rows)) return false;
  const WeightRounder<kRun> rounder(region, weights.last_factor);
  TileColumn decoded[kRun];
  for (uint64_t left = 0; left < width; left += kStep) {
    DecodeStep(weights, rows, count, left / kStep, AheadInPanel(region), decoded);
    rounder.Round(region.top, count, left / kStep, decoded);
    for (uint64_t i = 0; i < count; ++i) {
      float step[kStep];
      JAXCAST_UNROLL
      for (size_t j = 0; j < kRun; ++j)
        Store(step + j * kLanes, decoded[j][i] * rounder.last_factor());
      PutInOrder<kRun>(step);
      std::copy_n(step, Min(kStep, width - left), out + (region.top + i) * width + left);
    }
  }
  return !weights.saw_nonfinite();
}

}  // namespace jaxcast::cpu::JAXCAST_SET
