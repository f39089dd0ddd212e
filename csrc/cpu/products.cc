// Products of a few rows with narrow weights, summed in float32.
//
// With one row, each weight goes from its decoder straight into a sum. With more, there are not
// enough registers for that, so a few kilobytes are decoded into the first-level cache.
#include "cpu/weights.h"

namespace jaxcast::cpu::JAXCAST_SET {
namespace {

// A thread is worth waking for this many weights, times the rows.
constexpr uint64_t kWorkPerThread = 1 << 17;
// So many floats, of the rows or of their sums, stay in the first-level cache.
constexpr uint64_t kCachedFloats = 4096;

// Calls `run(first, size)` for groups of rows, whose size is a compile-time constant.
template <class Run>
void InGroups(uint64_t rows, Run run) {
  for (uint64_t first = 0; first < rows; first += 4) {
    Specialize<1, 2, 3, 4>(Min<uint64_t>(rows - first, 4), [&](auto size) { run(first, size); });
  }
}

// Decodes some steps of some rows into `tile`, one row after another.
template <class Weights>
JAXCAST_LOOP void DecodeTile(Weights& weights, const typename Weights::Row* rows, uint64_t count,
                             uint64_t first_step, uint64_t steps, uint64_t ahead,
                             F32* __restrict tile) {
  auto reader = weights.reader;
  for (uint64_t i = 0; i < count; ++i) {
    const auto row = rows[i];
    for (uint64_t step = first_step; step < first_step + steps; ++step, tile += Weights::kRun) {
      Prefetch(row.elements, step * kBytes + ahead);
      reader.Read(row, step, [&](int j, F32 values) { tile[j] = values; });
    }
  }
  weights.reader = reader;
}

// Weights stored as [out, in]. A task is a panel, and `x` is in the decoder's order.

template <class Weights>
JAXCAST_LOOP void DotOneRow(Weights& weights, const typename Weights::Row* rows, uint64_t count,
                            const F32* x, uint64_t steps, float* __restrict out) {
  auto reader = weights.reader;
  for (uint64_t i = 0; i < count; ++i) {
    const auto row = rows[i];
    F32 sums[4] = {};  // several, so that no addition waits for the last
    for (uint64_t step = 0; step < steps; ++step) {
      Prefetch(row.elements, step * kBytes + 2048);
      reader.Read(row, step, [&](int j, F32 values) {
        sums[j % 4] = MultiplyAdd(values, x[step * Weights::kRun + j], sums[j % 4]);
      });
    }
    out[i] = Sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }
  weights.reader = reader;
}

// Adds the products of `kRows` rows of `x` with the two rows of `tile` to `out`.
template <int kRows>
JAXCAST_LOOP void DotTile(const F32* tile, uint64_t length, const F32* x, uint64_t x_stride,
                          float* __restrict out) {
  F32 sums[kRows][2] = {};
  for (uint64_t i = 0; i < length; ++i) {
    const F32 first = tile[i], second = tile[length + i];
    JAXCAST_UNROLL
    for (int m = 0; m < kRows; ++m) {
      const F32 input = x[m * x_stride + i];
      sums[m][0] = MultiplyAdd(first, input, sums[m][0]);
      sums[m][1] = MultiplyAdd(second, input, sums[m][1]);
    }
  }
  JAXCAST_UNROLL
  for (int m = 0; m < kRows; ++m) {
    out[m * kPanelRows] += Sum(sums[m][0]);
    out[m * kPanelRows + 1] += Sum(sums[m][1]);
  }
}

// The vectors from one row of `x` to the next. A power of two would put all in one cache set.
template <size_t kRun>
uint64_t RowStride(const ProductShape& s) {
  return DivideUp(s.width, kRun * kLanes) * kRun + 64 / kBytes;
}

template <class Weights>
bool SumAlongWidth(Weights& weights, const Region& region, const F32* x, float* out) {
  constexpr uint64_t kRun = Weights::kRun, kStep = kRun * kLanes;
  constexpr uint64_t kTileSteps = kCachedFloats / kMostRows / kStep;
  const ProductShape& s = region.product.shape;
  const uint64_t count = region.bottom - region.top, steps = DivideUp(s.width, kStep);
  typename Weights::Row rows[kPanelRows];
  if (!weights.Prepare(region.top, region.bottom, rows)) return false;

  float sums[kMostRows * kPanelRows];
  if (s.rows == 1) {
    DotOneRow(weights, rows, count, x, steps, sums);
  } else {
    const uint64_t x_stride = RowStride<kRun>(s), ahead = 8 * s.width * 4 / kRun;
    F32 tile[2 * kTileSteps * kRun] = {};
    std::fill_n(sums, s.rows * kPanelRows, 0.0f);
    for (uint64_t step = 0; step < steps; step += kTileSteps) {
      const uint64_t tile_steps = Min(kTileSteps, steps - step);
      for (uint64_t i = 0; i < count; i += 2) {
        DecodeTile(weights, rows + i, Min<uint64_t>(2, count - i), step, tile_steps, ahead, tile);
        InGroups(s.rows, [&](uint64_t m, auto size) {
          DotTile<size()>(tile, tile_steps * kRun, x + m * x_stride + step * kRun, x_stride,
                          sums + m * kPanelRows + i);
        });
      }
    }
  }
  for (uint64_t m = 0; m < s.rows; ++m) {
    for (uint64_t i = 0; i < count; ++i) {
      out[m * s.height + region.top + i] = sums[m * kPanelRows + i] * weights.last_factor;
    }
  }
  return !weights.saw_nonfinite();
}

// Weights stored as [in, out]. A task is a strip of columns, and its sums are in the decoder's
// order. They stay in registers down a band of rows.

template <class Weights>
JAXCAST_LOOP void AddBandToOneRow(Weights& weights, const typename Weights::Row* rows,
                                  uint64_t count, const float* x, uint64_t steps, uint64_t ahead,
                                  F32* __restrict totals) {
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

// Adds `count` rows of `tile`, each `length` vectors long, to the totals of `kRows` rows of `x`.
template <int kRows>
JAXCAST_LOOP void AddTile(const F32* tile, uint64_t count, uint64_t length, const float* x,
                          uint64_t x_stride, F32* __restrict totals, uint64_t totals_stride) {
  for (uint64_t j = 0; j < length; j += 2) {
    F32 sums[kRows][2] = {};
    for (uint64_t i = 0; i < count; ++i) {
      const F32 first = tile[i * length + j], second = tile[i * length + j + 1];
      JAXCAST_UNROLL
      for (int m = 0; m < kRows; ++m) {
        const F32 input = Splat<F32>(x[m * x_stride + i]);
        sums[m][0] = MultiplyAdd(first, input, sums[m][0]);
        sums[m][1] = MultiplyAdd(second, input, sums[m][1]);
      }
    }
    JAXCAST_UNROLL
    for (int m = 0; m < kRows; ++m) {
      totals[m * totals_stride + j] += sums[m][0];
      totals[m * totals_stride + j + 1] += sums[m][1];
    }
  }
}

template <class Weights>
bool SumAlongHeight(Weights& weights, const Region& region, const float* x, float* out) {
  constexpr uint64_t kRun = Weights::kRun, kStep = kRun * kLanes, kTileSteps = 128 / kStep;
  const ProductShape& s = region.product.shape;
  const uint64_t columns = region.right - region.left, steps = DivideUp(columns, kStep);
  const uint64_t band = s.rows == 1 ? 8 : 32, ahead = band * s.width * 4 / kRun;
  std::vector<F32> totals(s.rows * steps * kRun);
  typename Weights::Row rows[kPanelRows];
  F32 tile[32 * kTileSteps * kRun];

  for (uint64_t top = 0; top < s.height; top += band) {
    const auto* first = rows + top % kPanelRows;
    if (first == rows && !weights.Prepare(top, Min(top + kPanelRows, s.height), rows)) return false;
    const uint64_t count = Min(band, s.height - top);
    if (s.rows == 1) {
      AddBandToOneRow(weights, first, count, x + top, steps, ahead, totals.data());
      continue;
    }
    for (uint64_t step = 0; step < steps; step += kTileSteps) {
      const uint64_t tile_steps = Min(kTileSteps, steps - step);
      DecodeTile(weights, first, count, step, tile_steps, ahead, tile);
      InGroups(s.rows, [&](uint64_t m, auto size) {
        AddTile<size()>(tile, count, tile_steps * kRun, x + m * s.height + top, s.height,
                        &totals[(m * steps + step) * kRun], steps * kRun);
      });
    }
  }
  for (uint64_t m = 0; m < s.rows; ++m) {
    for (uint64_t i = 0; i < columns; ++i) {
      const F32& total = totals[(m * steps + i / kStep) * kRun + i % kRun];
      out[m * s.width + region.left + i] = total[i % kStep / kRun] * weights.last_factor;
    }
  }
  return !weights.saw_nonfinite();
}

// Every row of `x` in a decoder's order, and padded with zeros.
template <size_t kRun>
Scratch InterleavedRows(const Product& p) {
  const ProductShape& s = p.shape;
  const uint64_t steps = DivideUp(s.width, kRun * kLanes), stride = RowStride<kRun>(s) * kLanes;
  Scratch result = NewScratch(s.batch * s.rows * stride);
  std::vector<float> padded(steps * kRun * kLanes);
  for (uint64_t m = 0; m < s.batch * s.rows; ++m) {
    std::copy_n(p.rows + m * s.width, s.width, padded.begin());
    Interleave<kRun>(padded.data(), steps, Floats(result) + m * stride);
  }
  return result;
}

// Splits the product into tasks. Each output is summed by one task, in an order that does not
// depend on the number of threads.
template <class Decoder, class Layout, bool kOffsets>
void MultiplyWith(const Product& p, const Threads& threads) {
  constexpr size_t kRun = Decoder::kRun, kStep = kRun * kLanes;
  const ProductShape& s = p.shape;
  const Decoder decoder(p.element);
  const Layout layout(s);
  const Scratch interleaved = s.sums_width ? InterleavedRows<kRun>(p) : nullptr;

  const uint64_t work = s.batch * s.rows * s.height * s.width;
  const uint64_t workers = std::clamp<uint64_t>(work / kWorkPerThread, 1, threads.count());
  const uint64_t strips = workers * DivideUp(s.width * s.rows, workers * kCachedFloats);
  const uint64_t share = s.sums_width ? kPanelRows : DivideUp(s.width, strips * kStep) * kStep;
  const uint64_t shares = DivideUp(s.outputs(), share);

  threads.Run(s.batch * shares, workers, [&](uint64_t task) {
    const uint64_t item = task / shares, matrix = p.first_matrix + item;
    const uint64_t begin = task % shares * share, end = Min(begin + share, s.outputs());
    const Region region = s.sums_width ? Region{p, matrix, begin, end, 0, s.width}
                                       : Region{p, matrix, 0, s.height, begin, end};
    float* out = p.out + item * s.rows * s.outputs();
    const auto sum = [&](auto weights) {
      if (!s.sums_width)
        return SumAlongHeight(weights, region, p.rows + item * s.rows * s.height, out);
      return SumAlongWidth(weights, region, &interleaved[item * s.rows * RowStride<kRun>(s)], out);
    };
    if (!sum(FastWeights<Decoder, Layout, kOffsets>(region, decoder, layout))) {
      sum(ExactWeights<kRun>(region));
    }
  });
}

template <class Decoder, bool kOffsets>
void ChooseLayout(const Product& p, const Threads& threads) {
  using PerLane = ScalePerLane<Decoder::kRun>;
  if (PerLane::Applies(p.shape)) return MultiplyWith<Decoder, PerLane, kOffsets>(p, threads);
  MultiplyWith<Decoder, ScalePerColumn<Decoder::kRun>, kOffsets>(p, threads);
}

}  // namespace

void Multiply(const Product& p, const Threads& threads) {
  if (p.element.bits == 4 && p.zero_points) return ChooseLayout<NibbleDecoder, true>(p, threads);
  if (p.element.bits == 4) return ChooseLayout<NibbleDecoder, false>(p, threads);
  if (p.element.is_float()) return ChooseLayout<FloatByteDecoder, false>(p, threads);
  if (p.zero_points || !p.element.is_signed())
    return ChooseLayout<IntegerByteDecoder, true>(p, threads);
  ChooseLayout<IntegerByteDecoder, false>(p, threads);
}

}  // namespace jaxcast::cpu::JAXCAST_SET
