// Products of one int8 row with weights stored as [out, in], in integers.
//
// Nothing is transposed: each lane sums its own run of inputs exactly, and then scales it.
#pragma once

#include "cpu/integer_decoders.h"

namespace jaxcast::cpu::JAXCAST_SET::integers {

// What a step of the weights meets. Past the row's end, the elements are zeros.
template <size_t kRun>
struct RowStep {
  U32 elements[kRun / 4];  // in the order of the decoder's bytes
  I32 minus_sums;          // of each run, by which the weights' zero point is multiplied
  F32 scales;
};

template <size_t kRun>
JAXCAST_LOOP void ReadSteps(const Product& p, uint64_t row, RowStep<kRun>* steps) {
  constexpr uint64_t kStep = kRun * kLanes;
  const ProductShape& s = p.shape;

  const uint8_t* scale = p.row_scales + 4 * row * s.row_scales();
  uint64_t column = 0, block_end = s.row_block;
  while (column < s.width) {
    RowStep<kRun>& step = *steps++;
    const uint8_t* in = p.rows + row * s.width + column;
    uint8_t padded[kStep] = {};
    if (s.width - column < kStep) in = static_cast<uint8_t*>(memcpy(padded, in, s.width - column));
    if constexpr (kRun == 8) {
      const U16 first = Load<U16>(in), second = Load<U16>(in + kBytes);
      step.elements[0] = U32(Narrow(first & 0xFF, second & 0xFF));
      step.elements[1] = U32(Narrow(first >> 8, second >> 8));
    } else {
      step.elements[0] = Load<U32>(in);
    }
    I32 sums{};
    for (const U32 x : step.elements) sums = DotBytes<true>(sums, Splat<U32>(0x01010101), x);
    step.minus_sums = -FinishDot<true>(sums);
    for (size_t lane = 0; lane < kLanes; ++lane, column += kRun) {
      if (column >= block_end && column < s.width) scale += 4, block_end += s.row_block;
      memcpy(reinterpret_cast<float*>(&step.scales) + lane, scale, 4);
    }
  }
}

// Several rows of the weights share each load of `x`.
constexpr uint64_t kTogether = 4;

template <bool kOffsets, class Weights, size_t kRun>
JAXCAST_LOOP void DotPanel(const Weights& weights, const typename Weights::Row* rows,
                           uint64_t count, const RowStep<kRun>* x, uint64_t steps,
                           float* __restrict out) {
  constexpr bool kSmall = kRun == 8;
  const auto [decoder, layout] = weights.reader;
  const I32 shared_zero_point = Truncate(Splat<F32>(-decoder.offset()));
  for (uint64_t first = 0; first < count; first += kTogether, rows += kTogether) {
    F32 totals[kTogether] = {};
    for (uint64_t step = 0; step < steps; ++step) {
      JAXCAST_UNROLL
      for (uint64_t i = 0; i < kTogether; ++i) {
        if (i * kBytes % 64 == 0)
          Prefetch(rows[0].elements, (step * kTogether + i) * kBytes + 4096);
        const auto bytes = decoder(Load<U32>(rows[i].elements + step * kBytes));
        I32 sums{};
        JAXCAST_UNROLL
        for (size_t j = 0; j < kRun / 4; ++j)
          sums = DotBytes<kSmall>(sums, bytes[j], x[step].elements[j]);
        const I32 zero_points =
            kOffsets ? Truncate(layout.At(rows[i].zero_points, step, 0)) : shared_zero_point;
        sums = FinishDot<kSmall>(sums) + zero_points * x[step].minus_sums;
        const F32 scales = layout.At(rows[i].scales, step, 0) * x[step].scales;
        totals[i] = MultiplyAdd(ToFloat(sums), scales, totals[i]);
      }
    }
    JAXCAST_UNROLL
    for (uint64_t i = 0; i < kTogether; ++i) out[first + i] = Sum(totals[i]) * weights.last_factor;
  }
}

// The weights must have a scale for each lane.
template <bool kOffsets, class Weights, size_t kRun>
bool SumOneRow(Weights& weights, const Region& region, const Group& group, const RowStep<kRun>* x,
               uint64_t steps) {
  const uint64_t count = region.bottom - region.top;
  typename Weights::Row rows[kPanelRows];
  if (!weights.Prepare(region.top, region.bottom, rows)) return false;
  std::fill(rows + count, rows + kPanelRows, rows[count - 1]);
  float sums[kPanelRows];
  DotPanel<kOffsets>(weights, rows, count, x, steps, sums);
  const Product& p = region.product;
  std::copy_n(sums, count, p.out + group.first_row * p.shape.height + region.top);
  return true;
}

}  // namespace jaxcast::cpu::JAXCAST_SET::integers
