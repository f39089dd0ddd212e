// Products of any number of rows, in float32.
//
// A tile of the weights is decoded into the first-level cache, and all rows then pass over it. Each
// lane of a tile belongs to one output, whichever way the weights are stored.
#pragma once

#include "cpu/rounded_weights.h"
#include "cpu/simd_products.h"
#include "cpu/tasks.h"

namespace jaxcast::cpu::JAXCAST_SET {

template <int kRows>
JAXCAST_LOOP void AddTileToBunch(const TileColumn* tile, uint64_t depth, const float* x,
                                 uint64_t x_stride, F32* __restrict totals, uint64_t stride) {
  F32 sums[kRows][kTileVectors] = {};
  for (uint64_t k = 0; k < depth; ++k) {
    F32 weights[kTileVectors];
    JAXCAST_UNROLL
    for (size_t v = 0; v < kTileVectors; ++v) weights[v] = tile[v][k];
    JAXCAST_UNROLL
    for (int m = 0; m < kRows; ++m) {
      const F32 input = Splat<F32>(x[m * x_stride + k]);
      JAXCAST_UNROLL
      for (size_t v = 0; v < kTileVectors; ++v)
        sums[m][v] = MultiplyAdd(weights[v], input, sums[m][v]);
    }
  }
  JAXCAST_UNROLL
  for (int m = 0; m < kRows; ++m) {
    JAXCAST_UNROLL
    for (size_t v = 0; v < kTileVectors; ++v) totals[m * stride + v] += sums[m][v];
  }
}

inline void AddTile(const TileColumn* tile, uint64_t depth, const float* x, uint64_t x_stride,
                    uint64_t rows, F32* totals, uint64_t stride) {
  InBunches<6>(rows, [&](uint64_t m, auto size) {
    AddTileToBunch<size()>(tile, depth, x + m * x_stride, x_stride, totals + m * stride, stride);
  });
}

// Decodes one step of some rows. Vector j of row i goes to `out[j][i]`.
template <class Weights>
JAXCAST_LOOP void DecodeStep(Weights& weights, const typename Weights::Row* rows, uint64_t count,
                             uint64_t step, uint64_t ahead, TileColumn* __restrict out) {
  auto reader = weights.reader;
  for (uint64_t i = 0; i < count; ++i) {
    Prefetch(rows[i].elements, step * kBytes + ahead);
    reader.Read(rows[i], step, [&](int j, F32 values) { out[j][i] = values; });
  }
  weights.reader = reader;
}

// Turns one decoded step of `kLanes` rows into a vector for each input, in the inputs' own order.
template <size_t kRun>
JAXCAST_LOOP void TransposeStep(const TileColumn* decoded, F32* __restrict out) {
  for (size_t j = 0; j < kRun; ++j) {
    JAXCAST_UNROLL
    for (size_t first = 0; first < kLanes; first += 4) {
      const auto vectors = LoadTransposed(
          [&](int row) { return reinterpret_cast<const float*>(&decoded[j][row]) + first; });
      JAXCAST_UNROLL
      for (size_t i = 0; i < 4; ++i) out[(first + i) * kRun + j] = F32(vectors[i]);
    }
  }
}

// For weights stored as [out, in]. `x` is the group's first row.
template <class Weights>
bool SumAlongWidth(Weights& weights, const Region& region, const Group& group, const float* x) {
  constexpr uint64_t kRun = Weights::kRun, kStep = kRun * kLanes, kOutputs = kTileVectors * kLanes;
  const uint64_t width = region.product.shape.width, count = region.bottom - region.top;
  typename Weights::Row rows[kPanelRows];
  if (!weights.Prepare(region.top, region.bottom, rows)) return false;
  std::fill(rows + count, rows + kPanelRows, rows[count - 1]);

  Totals<kRun> totals(region, group);
  const WeightRounder<kRun> rounder(region, weights.last_factor);
  const uint64_t ahead = AheadInPanel(region);
  TileColumn decoded[kRun], tile[kTileVectors];
  for (uint64_t left = 0; left < width; left += kTileDepth) {
    const uint64_t depth = Min(kTileDepth, width - left);
    for (uint64_t first = 0; first < count; first += kOutputs) {
      for (size_t v = 0; v < kTileVectors; ++v) {
        for (uint64_t k = 0; k < depth; k += kStep) {
          const uint64_t row = first + v * kLanes, step = (left + k) / kStep;
          DecodeStep(weights, rows + row, kLanes, step, ahead, decoded);
          rounder.Round(region.top + row, kLanes, step, decoded);
          TransposeStep<kRun>(decoded, tile[v] + k);
        }
      }
      AddTile(tile, depth, x + left, width, group.rows, totals.at(0, first / kLanes),
              totals.stride);
    }
  }
  totals.WriteOut(rounder.last_factor());
  return !weights.saw_nonfinite();
}

// For weights stored as [in, out].
template <class Weights>
bool SumAlongHeight(Weights& weights, const Region& region, const Group& group, const float* x) {
  constexpr uint64_t kRun = Weights::kRun;
  const ProductShape& s = region.product.shape;
  const uint64_t steps = DivideUp(region.right - region.left, kRun * kLanes);
  // With few rows, decoding takes most of the time, and a small tile keeps that in the cache.
  const uint64_t band = group.rows < 32 ? 32 : kTileDepth, ahead = band * s.width * 4 / kRun;
  Totals<kRun> totals(region, group);
  const WeightRounder<kRun> rounder(region, weights.last_factor);
  typename Weights::Row rows[kTileDepth];
  TileColumn tile[kRun];
  for (uint64_t top = 0; top < s.height; top += band) {
    const auto* first = rows + top % kTileDepth;
    if (first == rows && !weights.Prepare(top, Min(top + kTileDepth, s.height), rows)) return false;
    const uint64_t depth = Min(band, s.height - top);
    for (uint64_t step = 0; step < steps; ++step) {
      DecodeStep(weights, first, depth, step, ahead, tile);
      rounder.Round(top, depth, step, tile);
      for (size_t j = 0; j < kRun; j += kTileVectors) {
        AddTile(tile + j, depth, x + top, s.height, group.rows, totals.at(0, step * kRun + j),
                totals.stride);
      }
    }
  }
  totals.WriteOut(rounder.last_factor());
  return !weights.saw_nonfinite();
}

}  // namespace jaxcast::cpu::JAXCAST_SET
