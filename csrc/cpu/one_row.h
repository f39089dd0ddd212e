// Products of one row, in float32. Each weight goes from its decoder straight into a sum.
#pragma once

#include "cpu/tasks.h"

namespace jaxcast::cpu::JAXCAST_SET {

template <class Weights>
JAXCAST_LOOP void DotPanel(Weights& weights, const typename Weights::Row* rows, uint64_t count,
                           const F32* x, uint64_t steps, float* __restrict out) {
  auto reader = weights.reader;
  // Two rows go together, so that no addition waits for the last.
  for (uint64_t i = 0; i < count; i += 2) {
    const uint64_t next = Min(i + 1, count - 1);
    const auto first = rows[i], second = rows[next];
    F32 sums[2] = {};
    for (uint64_t step = 0; step < steps; ++step) {
      Prefetch(first.elements, 2 * step * kBytes + 4096);
      if (kBytes > 32) Prefetch(first.elements, (2 * step + 1) * kBytes + 4096);
      sums[0] = reader.AddDot(first, step, x + step * Weights::kRun, sums[0]);
      sums[1] = reader.AddDot(second, step, x + step * Weights::kRun, sums[1]);
    }
    out[i] = Sum(sums[0]) * weights.last_factor;
    out[next] = Sum(sums[1]) * weights.last_factor;
  }
  weights.reader = reader;
}

// For weights stored as [out, in]. `x` is in the decoder's order, padded with zeros, and far from
// float32's ends.
template <class Weights>
bool SumEachRowAlongWidth(Weights& weights, const Region& region, const Group& group,
                          const F32* x) {
  const ProductShape& s = region.product.shape;
  typename Weights::Row rows[kPanelRows];
  if (!weights.Prepare(region.top, region.bottom, rows)) return false;
  const uint64_t steps = DivideUp(s.width, Weights::kRun * kLanes);
  for (uint64_t m = 0; m < group.rows; ++m) {
    DotPanel(weights, rows, region.bottom - region.top, x + m * steps * Weights::kRun, steps,
             region.product.out + (group.first_row + m) * s.height + region.top);
  }
  return !weights.saw_nonfinite();
}

// The sums stay in registers down a band of rows.
template <class Weights>
JAXCAST_LOOP void AddBand(Weights& weights, const typename Weights::Row* rows, uint64_t count,
                          const float* x, uint64_t steps, uint64_t ahead, F32* __restrict totals) {
  constexpr size_t kRun = Weights::kRun;
  auto reader = weights.reader;
  for (uint64_t step = 0; step < steps; ++step, totals += kRun) {
    F32 sums[kRun];
    JAXCAST_UNROLL
    for (size_t j = 0; j < kRun; ++j) sums[j] = totals[j];
    for (uint64_t i = 0; i < count; ++i) {
      const F32 input = Splat<F32>(x[i]);
      Prefetch(rows[i].elements, step * kBytes + ahead);
      reader.Read(rows[i], step,
                  [&](int j, F32 values) { sums[j] = MultiplyAdd(values, input, sums[j]); });
    }
    JAXCAST_UNROLL
    for (size_t j = 0; j < kRun; ++j) totals[j] = sums[j];
  }
  weights.reader = reader;
}

// For weights stored as [in, out].
template <class Weights>
bool SumOneRowAlongHeight(Weights& weights, const Region& region, const Group& group,
                          const float* x) {
  constexpr uint64_t kRun = Weights::kRun, kBand = 8;
  const ProductShape& s = region.product.shape;
  const uint64_t steps = DivideUp(region.right - region.left, kRun * kLanes);
  Totals<kRun> totals(region, group);
  typename Weights::Row rows[kPanelRows];
  for (uint64_t top = 0; top < s.height; top += kBand) {
    const auto* first = rows + top % kPanelRows;
    if (first == rows && !weights.Prepare(top, Min(top + kPanelRows, s.height), rows)) return false;
    AddBand(weights, first, Min(kBand, s.height - top), x + top, steps, kBand * s.width * 4 / kRun,
            totals.at(0, 0));
  }
  totals.WriteOut(weights.last_factor);
  return !weights.saw_nonfinite();
}

}  // namespace jaxcast::cpu::JAXCAST_SET
