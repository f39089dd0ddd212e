// Readers that give a narrow matrix's dequantized values, one step at a time.
//
// A step is one vector of bytes: `kRun * kLanes` columns of one row, in a decoder's order. A reader
// is prepared for a panel of rows, and then `Read(row, step, use)` calls `use(j, values)`.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "cpu/scale_layouts.h"

namespace jaxcast::cpu::JAXCAST_SET {

// The outputs of a task, for weights stored as [out, in].
constexpr uint64_t kPanelRows = 64;
// The inputs of a tile. No reader is prepared for more rows than this.
constexpr uint64_t kTileDepth = 128;

// Decodes in registers, and multiplies by float32 scales. That is exact only for finite elements
// and for scales far from float32's ends, so the caller checks `Prepare` and `saw_nonfinite`.
template <class Decoder, class Layout, bool kOffsets>
class FastWeights {
 public:
  static constexpr size_t kRun = Decoder::kRun;

  struct Row {
    const uint8_t* elements;
    const float *scales, *zero_points;
  };

  // What an inner loop needs. It takes a copy, which the compiler can keep in registers.
  struct Reader {
    Decoder decoder;
    typename Layout::InRegion layout;

    template <class Use>
    void Read(const Row& row, uint64_t step, Use use) {
      F32 scales[kRun], zero_points[kRun];
      JAXCAST_UNROLL
      for (size_t j = 0; j < kRun; ++j) {
        scales[j] = layout.At(row.scales, step, j);
        zero_points[j] = kOffsets ? layout.At(row.zero_points, step, j) : F32{};
      }
      decoder.Decode(Load<U32>(row.elements + step * kBytes), [&](int j, F32 values) {
        use(j, (kOffsets ? values - zero_points[j] : values) * scales[j]);
      });
    }

    // Adds the products of a step with `x`. Where a run has one scale, its sum is scaled once, so
    // `x` must be far from float32's ends.
    F32 AddDot(const Row& row, uint64_t step, const F32* x, F32 total) {
      F32 sum{};
      if constexpr (std::is_same_v<Layout, ScalePerLane<kRun>>) {
        const F32 zero_points = kOffsets ? layout.At(row.zero_points, step, 0) : F32{};
        decoder.Decode(Load<U32>(row.elements + step * kBytes), [&](int j, F32 values) {
          sum = MultiplyAdd(kOffsets ? values - zero_points : values, x[j], sum);
        });
        return MultiplyAdd(sum, layout.At(row.scales, step, 0), total);
      }
      Read(row, step, [&](int j, F32 values) { sum = MultiplyAdd(values, x[j], sum); });
      return total + sum;
    }
  };

  FastWeights(const Region& region, const Decoder& decoder, const Layout& layout)
      : reader{decoder, {layout, region}},
        region_(region),
        row_length_(Layout::RowLength(region)),
        scales_(MostBlocks()),
        zero_points_(kOffsets ? MostBlocks() : 0) {
    // The tensor scale's exponent goes into the scales, which is exact. Its significand waits
    // until after the sum, so that no weight is rounded twice.
    const double tensor_scale = region.tensor_scale();
    is_moderate_ = std::fabs(tensor_scale) >= 0x1p-80 && std::fabs(tensor_scale) <= 0x1p80;
    const double power = BitCast<double>(BitCast<uint64_t>(tensor_scale) & 0x7FF0000000000000);
    factor_ = is_moderate_ ? static_cast<float>(power) * decoder.factor() : 0;
    last_factor = is_moderate_ ? static_cast<float>(tensor_scale / power) : 0;
    // A sum of integers under narrow scales is far from float32's ends, so there all of it can
    // wait.
    if (Decoder::kGivesIntegers && !has_wide_scales()) last_factor *= std::exchange(factor_, 1);
  }

  // Fills in `rows` for up to `kTileDepth` rows. Returns false if a scale is too extreme.
  bool Prepare(uint64_t top, uint64_t bottom, Row* rows) {
    const uint64_t height = region_.product.shape.block_height;
    const uint64_t first = top / height, count = (bottom - 1) / height + 1 - first;
    if (!is_moderate_) return false;
    if (first != first_block_row_ || count > block_rows_) {
      first_block_row_ = first, block_rows_ = count;
      if (!ReadScales()) return false;
      if (kOffsets) ReadZeroPoints();
    }
    const auto [elements, stride] = Elements(top, bottom);
    for (uint64_t i = 0, start = 0, within = top % height; i < bottom - top; ++i) {
      rows[i] = {elements + i * stride, scales_.get() + start,
                 kOffsets ? zero_points_.get() + start : nullptr};
      if (++within == height) within = 0, start += row_length_;
    }
    return true;
  }

  bool saw_nonfinite() const { return reader.decoder.saw_nonfinite(); }

  Reader reader;
  float last_factor;  // by which the sums are yet to be multiplied

 private:
  bool has_wide_scales() const { return region_.product.scale.bias > 63; }

  // Widening writes up to a batch too many, and a zero point may have a neighbour before it.
  uint64_t MostBlocks() const {
    const uint64_t rows = Min(kTileDepth, region_.bottom - region_.top);
    return ((rows - 1) / region_.product.shape.block_height + 2) * row_length_ + kBytes + 1;
  }

  // Widens the panel's part of a per-block array, and calls `adjust(numbers, count, first)` on each
  // stretch of it. `first` counts the panel's blocks before that stretch.
  template <class Adjust>
  void ReadBlocks(const Format& format, const uint8_t* array, float* out, Adjust adjust) const {
    const ProductShape& s = region_.product.shape;
    const uint64_t across = region_.blocks_across();
    const bool is_one_stretch = row_length_ == across && across == DivideUp(s.width, s.block_width);
    const uint64_t stretches = is_one_stretch ? 1 : block_rows_;
    const uint64_t count = is_one_stretch ? block_rows_ * across : across;
    for (uint64_t i = 0; i < stretches; ++i, out += row_length_) {
      const uint64_t index = region_.BlockIndex(first_block_row_ + i, region_.first_block());
      if (array) {
        const uint64_t extra = format.bits == 4 ? index % 2 : 0;  // in the same byte
        const uint8_t* in = array + index * format.stored_bits() / 8;
        WidenToFloat32(format, in, count + extra, out);
        if (extra) memmove(out, out + 1, count * sizeof(float));
      } else {
        std::fill(out, out + count, 0.0f);
      }
      adjust(out, count, i * across);
      for (uint64_t row = 0; row < count; row += across) Layout::Arrange(region_, out + row);
    }
  }

  bool ReadScales() {
    bool all_usable = true;
    const Product& p = region_.product;

    ReadBlocks(p.scale, p.scales, scales_.get(),
               [&](float* scales, uint64_t count, uint64_t first) {
                 int32_t any_extreme = 0;
                 for (uint64_t i = 0; has_wide_scales() && i < count; ++i)
                   any_extreme |= IsBeyond<90>(scales[i]);
                 for (uint64_t i = 0; any_extreme && all_usable && i < count; ++i) {
                   // A block of zeros has the smallest e8m0 scale. It is too common to take the
                   // slow way.
                   if (IsBeyond<90>(scales[i]))
                     all_usable = std::fabs(scales[i]) < 1 && IsAllZeros(first + i);
                 }
                 const float factor = factor_;
                 for (uint64_t i = 0; factor != 1 && i < count; ++i) scales[i] *= factor;
               });
    return all_usable;
  }

  void ReadZeroPoints() {
    const float offset = reader.decoder.offset();
    const Product& p = region_.product;
    ReadBlocks(p.element, p.zero_points, zero_points_.get(),
               [=](float* out, uint64_t count, uint64_t) {
                 for (uint64_t i = 0; i < count; ++i) out[i] -= offset;
               });
  }

  // Whether the region's part of this block of the panel is zero, whatever its scale.
  bool IsAllZeros(uint64_t block) const {
    const Product& p = region_.product;
    const uint64_t across = region_.blocks_across();
    const uint64_t top = (first_block_row_ + block / across) * p.shape.block_height;
    const uint64_t left = (region_.first_block() + block % across) * p.shape.block_width;
    const uint64_t bottom = Min(top + p.shape.block_height, region_.bottom);
    const uint64_t right = Min(left + p.shape.block_width, region_.right);
    for (uint64_t row = Max(top, region_.top); row < bottom; ++row) {
      for (uint64_t column = Max(left, region_.left); column < right; ++column) {
        if (ValueAt(p.element, p.elements, region_.ElementIndex(row, column)) != 0) return false;
      }
    }
    return !p.zero_points;
  }

  // Where the panel's elements are, and the bytes from one row to the next. A row's last step may
  // run on into the next row, which does no harm. The panel is copied only if it would run past
  // the array, or if its rows start in the middle of a byte.
  std::pair<const uint8_t*, uint64_t> Elements(uint64_t top, uint64_t bottom) {
    constexpr uint64_t kPerByte = kRun / 4;
    const Product& p = region_.product;
    const uint64_t columns = region_.right - region_.left;
    const uint64_t stride = DivideUp(columns, kRun * kLanes) * kBytes;
    const uint64_t end = region_.ElementIndex(bottom - 1, region_.left) + stride * kPerByte;
    if (p.shape.width % kPerByte == 0 && end <= p.shape.matrices * p.shape.height * p.shape.width) {
      return {p.elements + region_.ElementIndex(top, region_.left) / kPerByte,
              p.shape.width / kPerByte};
    }
    copy_.resize((bottom - top) * stride);
    for (uint64_t row = top; row < bottom; ++row) {
      const uint64_t index = region_.ElementIndex(row, region_.left);
      const uint8_t* __restrict in = p.elements + index / kPerByte;
      uint8_t* __restrict out = &copy_[(row - top) * stride];
      if (index % kPerByte == 0) {
        memcpy(out, in, DivideUp(columns, kPerByte));
      } else {
        for (uint64_t i = 0; i < columns / 2; ++i) out[i] = in[i] >> 4 | in[i + 1] << 4;
        if (columns % 2) out[columns / 2] = in[columns / 2] >> 4;
      }
    }
    return {copy_.data(), stride};
  }

  const Region& region_;
  const uint64_t row_length_;
  Scratch<float> scales_, zero_points_;
  std::vector<uint8_t> copy_;
  uint64_t first_block_row_ = 0, block_rows_ = 0;  // whose scales have been read
  float factor_;
  bool is_moderate_;
};

// Dequantizes each element by the rule itself: the exact product, rounded once, saturating.
template <size_t kRunOfDecoder>
class ExactWeights {
 public:
  static constexpr size_t kRun = kRunOfDecoder;

  struct Row {
    const uint8_t* elements;  // only to prefetch
    uint64_t index;
  };

  struct Reader {
    const Region* region;

    template <class Use>
    void Read(const Row& row, uint64_t step, Use use) const {
      F32 values[kRun] = {};
      Dequantize(*region, row.index, region->left + step * kRun * kLanes, values);
      for (size_t j = 0; j < kRun; ++j) use(j, values[j]);
    }

    F32 AddDot(const Row& row, uint64_t step, const F32* x, F32 total) const {
      F32 sum{};
      Read(row, step, [&](int j, F32 values) { sum = MultiplyAdd(values, x[j], sum); });
      return total + sum;
    }
  };

  explicit ExactWeights(const Region& region) : reader{&region} {}

  bool Prepare(uint64_t top, uint64_t bottom, Row* rows) const {
    for (uint64_t row = top; row < bottom; ++row) rows[row - top] = {nullptr, row};
    return true;
  }
  bool saw_nonfinite() const { return false; }

  Reader reader;
  const float last_factor = 1;

 private:
  __attribute__((noinline)) static void Dequantize(const Region& region, uint64_t row,
                                                   uint64_t left, F32* values) {
    for (uint64_t i = 0; i < Min<uint64_t>(kRun * kLanes, region.right - left); ++i) {
      values[i % kRun][i / kRun] = Saturated(region.ExactValue(row, left + i));
    }
  }
};

}  // namespace jaxcast::cpu::JAXCAST_SET
