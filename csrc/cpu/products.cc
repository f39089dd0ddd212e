// Products with narrow weights, summed in float32: which decoder and which loops each one takes.
#include "cpu/float_tiles.h"
#include "cpu/one_row.h"
#include "cpu/wide_copy.h"

namespace jaxcast::cpu::JAXCAST_SET {
namespace {

// The values of int8 rows, by the rule of `dequantize`.
std::vector<float> DequantizedRows(const Product& p) {
  const ProductShape& s = p.shape;
  const uint64_t inputs = s.inputs();
  std::vector<float> rows(s.rows * inputs);
  for (uint64_t m = 0, block = 0; m < s.rows; ++m) {
    for (uint64_t first = 0; first < inputs; first += s.row_block) {
      const double scale = ValueAt(kFloat32, p.row_scales, block++);
      for (uint64_t i = m * inputs + first; i < m * inputs + Min(first + s.row_block, inputs);
           ++i) {
        rows[i] = Saturated(Scaled(static_cast<int8_t>(p.rows[i]), scale));
      }
    }
  }
  return rows;
}

// The rows of each group that has too few to pay for a tile, unless one has an extreme value: in a
// decoder's order, and padded with zeros.
template <size_t kRun>
class LoneRows {
 public:
  LoneRows(const Product& p, const float* x)
      : steps_(DivideUp(p.shape.width, kRun * kLanes)),
        rows_(Find(p, x)),
        values_(rows_.size() * steps_ * kRun) {
    const uint64_t width = p.shape.width, length = steps_ * kRun * kLanes;
    const Scratch<float> padded(length);
    for (size_t i = 0; i < rows_.size(); ++i) {
      std::fill(std::copy_n(x + rows_[i] * width, width, padded.get()), padded.get() + length,
                0.0f);
      Interleave<kRun>(padded.get(), steps_, reinterpret_cast<float*>(values_.get()) + i * length);
    }
  }

  // Null for any other row.
  const F32* operator[](uint64_t row) const {
    const size_t i = std::lower_bound(rows_.begin(), rows_.end(), row) - rows_.begin();
    return i < rows_.size() && rows_[i] == row ? &values_[i * steps_ * kRun] : nullptr;
  }

 private:
  static std::vector<uint64_t> Find(const Product& p, const float* x) {
    std::vector<uint64_t> rows;
    for (const Group& group : p.groups) {
      if (group.rows > 2 || !p.shape.sums_width || p.shape.rows == 0) continue;
      int32_t any_extreme = 0;
      const float* row = x + group.first_row * p.shape.width;
      for (uint64_t i = 0; i < group.rows * p.shape.width; ++i)
        any_extreme |= IsBeyond<100>(row[i]);
      for (uint64_t m = 0; !any_extreme && m < group.rows; ++m) rows.push_back(group.first_row + m);
    }
    return rows;
  }

  uint64_t steps_;
  std::vector<uint64_t> rows_;
  Scratch<F32> values_;
};

template <class Decoder, class Layout, bool kOffsets>
void MultiplyWith(const Product& p, const float* x, const Threads& threads) {
  constexpr size_t kRun = Decoder::kRun;
  const ProductShape& s = p.shape;
  const Decoder decoder(p.element);
  const Layout layout(s);
  const LoneRows<kRun> lone_rows(p, x);
  InTasks(p, kRun * kLanes, threads, [&](const Region& region, const Group& group) {
    const auto sum = [&](auto&& weights) {
      if (s.rows == 0)
        return WriteWeights(weights, region, p.out + group.first_row * s.height * s.width);
      const float* own = x + group.first_row * s.inputs();
      const bool is_exact = s.rounding == kMayStayExact;
      if (!s.sums_width) {
        return is_exact && group.rows == 1 ? SumOneRowAlongHeight(weights, region, group, own)
                                           : SumAlongHeight(weights, region, group, own);
      }
      const F32* lone = is_exact ? lone_rows[group.first_row] : nullptr;
      return lone ? SumEachRowAlongWidth(weights, region, group, lone)
                  : SumAlongWidth(weights, region, group, own);
    };
    if (!sum(FastWeights<Decoder, Layout, kOffsets>(region, decoder, layout))) {
      sum(ExactWeights<kRun>(region));
    }
  });
}

template <class Decoder, bool kOffsets>
void ChooseLayout(const Product& p, const float* x, const Threads& threads) {
  using PerLane = ScalePerLane<Decoder::kRun>;
  if (PerLane::Applies(p.shape)) return MultiplyWith<Decoder, PerLane, kOffsets>(p, x, threads);
  MultiplyWith<Decoder, ScalePerColumn<Decoder::kRun>, kOffsets>(p, x, threads);
}

void ChooseDecoder(const Product& p, const float* x, const Threads& threads) {
  if (p.element.bits == 4 && p.zero_points) return ChooseLayout<NibbleDecoder, true>(p, x, threads);
  if (p.element.bits == 4) return ChooseLayout<NibbleDecoder, false>(p, x, threads);
  if (p.element.is_float()) return ChooseLayout<FloatByteDecoder, false>(p, x, threads);
  if (p.zero_points || !p.element.is_signed())
    return ChooseLayout<IntegerByteDecoder, true>(p, x, threads);
  ChooseLayout<IntegerByteDecoder, false>(p, x, threads);
}

}  // namespace

void MultiplyInFloats(const Product& p, const Threads& threads) {
  if (p.shape.row_block) return ChooseDecoder(p, DequantizedRows(p).data(), threads);
  ChooseDecoder(p, reinterpret_cast<const float*>(p.rows), threads);
}

}  // namespace jaxcast::cpu::JAXCAST_SET
