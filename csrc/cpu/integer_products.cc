// Products of int8 rows with 8-bit or 4-bit weights, summed in integers: which loops each one
// takes.
#include <atomic>
#include <numeric>

#include "cpu/integer_one_row.h"
#include "cpu/integer_tiles.h"

namespace jaxcast::cpu::JAXCAST_SET {
namespace integers {
namespace {

// Calls `sum(weights, region, group)` for each task. Returns false if any of them does.
template <class Layout, bool kOffsets, class Decoder, class Sum>
bool SumAll(const Product& p, const Decoder& decoder, const Threads& threads, Sum sum) {
  const Layout layout(p.shape);
  std::atomic<bool> has_failed{false};
  InTasks(p, Decoder::kRun * kLanes, threads, [&](const Region& region, const Group& group) {
    FastWeights<Decoder, Layout, kOffsets> weights(region, decoder, layout);
    if (!sum(weights, region, group)) has_failed = true;
  });
  return !has_failed;
}

template <bool kOffsets, class Decoder>
bool MultiplyLoneRows(const Product& p, const Decoder& decoder, const Threads& threads) {
  const uint64_t steps = DivideUp(p.shape.width, Decoder::kRun * kLanes);
  const Scratch<RowStep<Decoder::kRun>> x(p.groups.size() * steps);
  for (uint64_t row = 0; row < p.groups.size(); ++row) ReadSteps(p, row, &x[row * steps]);
  return SumAll<ScalePerLane<Decoder::kRun>, kOffsets>(
      p, decoder, threads, [&](auto& weights, const Region& region, const Group& group) {
        return SumOneRow<kOffsets>(weights, region, group, &x[group.first_row * steps], steps);
      });
}

// The longest stretch that divides a tile, and the blocks of both factors.
uint64_t StretchOf(const ProductShape& s, uint64_t most_terms) {
  uint64_t stretch = s.sums_width ? kLongestStretch : kTileDepth;
  while (stretch > most_terms) stretch /= 2;
  for (const uint64_t block : {s.row_block, s.sums_width ? s.block_width : s.block_height}) {
    if (block < s.inputs()) stretch = std::gcd(stretch, block);
  }
  return stretch;
}

template <bool kOffsets, class Decoder>
bool ChooseLoops(const Product& p, const Decoder& decoder, const Threads& threads) {
  using PerLane = ScalePerLane<Decoder::kRun>;
  const ProductShape& s = p.shape;
  const uint64_t stretch = StretchOf(s, decoder.most_terms());
  if (stretch < kShortestStretch) return false;
  const auto is_lone = [](const Group& group) { return group.rows == 1; };
  if (s.sums_width && std::all_of(p.groups.begin(), p.groups.end(), is_lone)) {
    return MultiplyLoneRows<kOffsets>(p, decoder, threads);
  }

  Rows x(s, stretch);
  ForEachRow(s, threads, [&](uint64_t row) { x.Read(p, row, Decoder::kRun == 8 && s.sums_width); });
  const auto sum = [&](auto& weights, const Region& region, const Group& group) {
    return s.sums_width ? SumAlongWidth<kOffsets>(weights, region, group, x)
                        : SumAlongHeight<kOffsets>(weights, region, group, x);
  };
  if (PerLane::Applies(s)) return SumAll<PerLane, kOffsets>(p, decoder, threads, sum);
  return SumAll<ScalePerColumn<Decoder::kRun>, kOffsets>(p, decoder, threads, sum);
}

template <class Decoder>
bool ChooseOffsets(const Product& p, const Threads& threads) {
  const Decoder decoder(p.element);
  return p.zero_points ? ChooseLoops<true>(p, decoder, threads)
                       : ChooseLoops<false>(p, decoder, threads);
}

// Whether a row's scale, times a weight's, might not be a normal number.
bool HasExtremeScale(const Product& p) {
  int32_t any = 0;
  const uint64_t count = p.shape.rows * p.shape.row_scales();
  for (uint64_t i = 0; i < count; ++i) any |= IsBeyond<30>(Load<float>(p.row_scales + 4 * i));
  return any;
}

}  // namespace
}  // namespace integers

bool MultiplyInIntegers(const Product& p, const Threads& threads) {
  using namespace integers;
  const ProductShape& s = p.shape;
  if (s.rounding != kMayStayExact || HasExtremeScale(p)) return false;
  if (p.element.bits == 4) return ChooseOffsets<BytesOfNibbles>(p, threads);
  // Only a scale that was rounded down gives -128, which `DotBytes` does not take with such
  // weights.
  if (p.element.is_float() || memchr(p.rows, 0x80, s.rows * s.inputs())) return false;
  return ChooseOffsets<BytesOfBytes>(p, threads);
}

}  // namespace jaxcast::cpu::JAXCAST_SET
