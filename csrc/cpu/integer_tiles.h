// Products of any number of int8 rows, in integers.
//
// The summed axis is cut into stretches, along each of which neither factor's scale changes. A
// stretch is summed exactly, and then scaled and added in float32. As in float_tiles.h, a tile of
// the weights is decoded once for all rows. Each of its lanes holds four bytes of one output.
#pragma once

#include "cpu/integer_decoders.h"
#include "cpu/tasks.h"

namespace jaxcast::cpu::JAXCAST_SET::integers {

constexpr int kBunch = kRegisters == 32 ? 6 : 4;  // the rows whose sums fit in the registers
constexpr uint64_t kShortestStretch = 8;          // the elements of a word of 4-bit weights
constexpr uint64_t kLongestStretch = 256;

// What one stretch of a row needs beside its elements.
struct RowStretch {
  int32_t minus_sum;  // of the elements, by which the weights' zero point is multiplied
  float scale;
};

// The rows, padded with zeros, and with their elements in the order of the weights' bytes.
class Rows {
 public:
  Rows(const ProductShape& s, uint64_t stretch)
      : stretch(stretch),
        stretches(DivideUp(s.inputs(), stretch)),
        stride(stretches * stretch + 64),  // which is then no power of two
        elements_(s.rows * stride),
        about_(s.rows * stretches) {}

  JAXCAST_LOOP void Read(const Product& p, uint64_t row, bool evens_first) {
    const ProductShape& s = p.shape;
    int8_t* __restrict out = &elements_[row * stride];
    memcpy(out, p.rows + row * s.inputs(), s.inputs());
    std::fill(out + s.inputs(), out + stride, 0);
    const uint8_t* scale = p.row_scales + 4 * row * s.row_scales();
    for (uint64_t i = 0, block_end = s.row_block; i < stretches; ++i) {
      if (i * stretch >= block_end) scale += 4, block_end += s.row_block;
      about_[row * stretches + i] = {-Total(out + i * stretch), Load<float>(scale)};
    }
    for (uint64_t i = 0; evens_first && i < stretches * stretch; i += kBytes) {
      Store(out + i, LookUpBytes(Load<U8>(out + i), EvensFirst()));
    }
  }

  const int8_t* elements(uint64_t row, uint64_t input) const {
    return &elements_[row * stride + input];
  }
  const RowStretch* about(uint64_t row, uint64_t input) const {
    return &about_[row * stretches + input / stretch];
  }

  const uint64_t stretch, stretches, stride;

 private:
  // The order of each eight elements, for `LookUpBytes`.
  static U32 EvensFirst() {
    constexpr uint32_t kQuad[] = {0x06040200, 0x07050301, 0x0E0C0A08, 0x0F0D0B09};
    return LoadQuads([&](int) { return kQuad; });
  }

  // Of a stretch, eight elements at a time. Flipping an element's top bit adds 128.
  int32_t Total(const int8_t* elements) const {
    constexpr uint64_t kEvens = 0x00FF00FF00FF00FF;
    uint64_t sums = 0;
    for (uint64_t i = 0; i < stretch; i += 8) {
      const uint64_t bytes = Load<uint64_t>(elements + i) ^ 0x8080808080808080;
      sums += (bytes & kEvens) + (bytes >> 8 & kEvens);
    }
    return static_cast<int32_t>((sums * 0x0001000100010001 >> 48) - 128 * stretch);
  }

  Scratch<int8_t> elements_;
  Scratch<RowStretch> about_;
};

// Of a vector of outputs, along one stretch.
struct Scaling {
  F32 scales;
  I32 zero_points;
};

// The spare vector keeps neighbouring columns in different sets of the cache.
using TileColumn = U32[kLongestStretch / 4 + 1];

struct Tile {
  const TileColumn* bytes;
  const Scaling* const* scalings;  // for each stretch, those of all the decoded columns
  uint64_t first_column, first_input, depth;
};

// Without `kOffsets`, all weights have the same zero point.
template <int kRows, bool kSmall, bool kOffsets>
JAXCAST_LOOP void AddTileToBunch(const Tile tile, const Rows& rows, uint64_t first_row,
                                 F32* __restrict totals, uint64_t stride) {
  const TileColumn* bytes = tile.bytes + tile.first_column;
  const int8_t* x = rows.elements(first_row, tile.first_input);
  const RowStretch* about = rows.about(first_row, tile.first_input);
  const uint64_t x_stride = rows.stride, about_stride = rows.stretches, length = rows.stretch / 4;
  const uint64_t words = DivideUp(tile.depth, kShortestStretch) * kShortestStretch / 4;
  for (uint64_t k = 0, i = 0; k < words; ++i, ++about) {
    const Scaling* scalings = tile.scalings[i] + tile.first_column;
    I32 sums[kRows][kTileVectors] = {};
    const uint64_t end = Min(k + length, words);
    do {
      U32 weights[kTileVectors];
      JAXCAST_UNROLL
      for (size_t v = 0; v < kTileVectors; ++v) weights[v] = bytes[v][k];
      JAXCAST_UNROLL
      for (int m = 0; m < kRows; ++m) {
        const U32 inputs = Splat<U32>(Load<uint32_t>(x + m * x_stride + 4 * k));
        JAXCAST_UNROLL
        for (size_t v = 0; v < kTileVectors; ++v)
          sums[m][v] = DotBytes<kSmall>(sums[m][v], weights[v], inputs);
      }
    } while (++k < end);
    JAXCAST_UNROLL
    for (int m = 0; m < kRows; ++m) {
      const RowStretch row = about[m * about_stride];
      JAXCAST_UNROLL
      for (size_t v = 0; v < kTileVectors; ++v) {
        const I32 sum =
            FinishDot<kSmall>(sums[m][v]) + scalings[kOffsets ? v : 0].zero_points * row.minus_sum;
        const F32 scales = scalings[v].scales * row.scale;
        totals[m * stride + v] = MultiplyAdd(ToFloat(sum), scales, totals[m * stride + v]);
      }
    }
  }
}

template <bool kOffsets, size_t kRun>
void AddTile(const Tile& tile, const Rows& rows, const Group& group, Totals<kRun>& totals,
             uint64_t vector) {
  InBunches<kBunch>(group.rows, [&](uint64_t m, auto size) {
    AddTileToBunch<size(), kRun == 8, kOffsets>(tile, rows, group.first_row + m,
                                                totals.at(m, vector), totals.stride);
  });
}

// Weights stored as [out, in]. A word holds neighbouring inputs, so words need only be transposed.

template <class Decoder, class Row>
JAXCAST_LOOP void DecodeAlongWidth(const Decoder decoder, const Row* rows, uint64_t left,
                                   uint64_t depth, uint64_t ahead, U32* __restrict out) {
  constexpr uint64_t kPerByte = Decoder::kRun / 4;
  const uint8_t* starts[kLanes];
  for (size_t lane = 0; lane < kLanes; ++lane) starts[lane] = rows[lane].elements + left / kPerByte;
  for (uint64_t i = 0; i * kPerByte < depth; i += 16) {
    // Four of these steps read a line of the cache from each row.
    for (size_t lane = i / 16 % 4; lane < kLanes; lane += 4) Prefetch(starts[lane], i + ahead);
    const auto vectors = LoadTransposed([&](int lane) { return starts[lane] + i; });
    JAXCAST_UNROLL
    for (const U32 words : vectors) {
      JAXCAST_UNROLL
      for (const U32 bytes : decoder(words)) *out++ = bytes;
    }
  }
}

// Fills in [blocks, kPanelRows / kLanes], and up to three blocks more.
template <bool kOffsets, class Row>
JAXCAST_LOOP void TransposeScalings(const Row* rows, uint64_t blocks, float offset,
                                    Scaling* __restrict out) {
  constexpr uint64_t kColumns = kPanelRows / kLanes;
  for (uint64_t v = 0; v < kColumns; ++v, rows += kLanes) {
    for (uint64_t b = 0; b < blocks; b += 4) {
      const auto scales = LoadTransposed([&](int lane) { return rows[lane].scales + b; });
      std::array<U32, 4> zero_points;
      zero_points.fill(U32(Splat<F32>(-offset)));
      if (kOffsets) zero_points = LoadTransposed([&](int i) { return rows[i].zero_points + b; });
      JAXCAST_UNROLL
      for (int i = 0; i < 4; ++i)
        out[(b + i) * kColumns + v] = {F32(scales[i]), Truncate(F32(zero_points[i]))};
    }
  }
}

template <bool kOffsets, class Weights>
bool SumAlongWidth(Weights& weights, const Region& region, const Group& group, const Rows& x) {
  constexpr uint64_t kColumns = kPanelRows / kLanes;
  const ProductShape& s = region.product.shape;
  const auto& decoder = weights.reader.decoder;
  const uint64_t count = region.bottom - region.top, blocks = region.blocks_across();
  typename Weights::Row rows[kPanelRows];
  if (!weights.Prepare(region.top, region.bottom, rows)) return false;
  std::fill(rows + count, rows + kPanelRows, rows[count - 1]);
  const Scratch<Scaling> table((blocks + 3) * kColumns);
  TransposeScalings<kOffsets>(rows, blocks, decoder.offset(), table.get());

  Totals<Weights::kRun> totals(region, group);
  const uint64_t ahead = AheadInPanel(region);
  TileColumn bytes[kColumns];
  const Scaling* scalings[kLongestStretch / kShortestStretch];
  for (uint64_t left = 0, block = 0; left < s.width; left += kLongestStretch) {
    const uint64_t depth = Min(kLongestStretch, s.width - left);
    for (uint64_t i = 0; i * x.stretch < depth; ++i) {
      if (left + i * x.stretch >= (block + 1) * s.block_width) ++block;
      scalings[i] = &table[block * kColumns];
    }
    for (uint64_t first = 0; first * kLanes < count; first += kTileVectors) {
      for (uint64_t v = first; v < first + kTileVectors; ++v) {
        DecodeAlongWidth(decoder, rows + v * kLanes, left, depth, ahead, bytes[v]);
      }
      AddTile<kOffsets>({bytes, scalings, first, left, depth}, x, group, totals, first);
    }
  }
  totals.WriteOut(weights.last_factor);
  return true;
}

// Weights stored as [in, out]. A word holds neighbouring outputs, so bytes of four rows are joined.

// Vector j has byte j of each lane, from each of the four in turn.
inline std::array<U32, 4> TransposeBytes(const std::array<U32, 4>& x) {
  const auto exchange = [](U32 a, U32 b, int bits, uint32_t low) {
    return Pair<U32>{(a & low) | (b << bits & ~low), (a >> bits & low) | (b & ~low)};
  };
  const auto [a, b] = exchange(x[0], x[1], 8, 0x00FF00FF);
  const auto [c, d] = exchange(x[2], x[3], 8, 0x00FF00FF);
  const auto [first, third] = exchange(a, c, 16, 0xFFFF);
  const auto [second, fourth] = exchange(b, d, 16, 0xFFFF);
  return {first, second, third, fourth};
}

template <class Decoder, class Row>
JAXCAST_LOOP void DecodeAlongHeight(const Decoder decoder, const Row* rows, uint64_t depth,
                                    uint64_t step, uint64_t ahead, TileColumn* __restrict out) {
  constexpr uint64_t kPerByte = Decoder::kRun / 4;
  for (uint64_t k = 0; k < DivideUp(depth, kShortestStretch) * kShortestStretch; k += 4) {
    std::array<U32, 4> words;
    JAXCAST_UNROLL
    for (int i = 0; i < 4; ++i) {
      Prefetch(rows[k + i].elements, step * kBytes + ahead);
      words[i] = Load<U32>(rows[k + i].elements + step * kBytes);
    }
    words = TransposeBytes(words);
    JAXCAST_UNROLL
    for (size_t j = 0; j < 4; ++j) {
      const auto bytes = decoder(words[j]);
      JAXCAST_UNROLL
      for (size_t i = 0; i < kPerByte; ++i) out[j * kPerByte + i][k / 4] = bytes[i];
    }
  }
}

template <bool kOffsets, class Weights>
bool SumAlongHeight(Weights& weights, const Region& region, const Group& group, const Rows& x) {
  constexpr uint64_t kRun = Weights::kRun;
  const ProductShape& s = region.product.shape;
  const auto& [decoder, layout] = weights.reader;
  const uint64_t steps = DivideUp(region.right - region.left, kRun * kLanes);
  const uint64_t ahead = kTileDepth * s.width * 4 / kRun;
  Totals<kRun> totals(region, group);
  typename Weights::Row rows[kTileDepth];
  TileColumn bytes[kRun];
  Scaling table[kTileDepth / kShortestStretch][kRun];
  const Scaling* scalings[kTileDepth / kShortestStretch];
  for (uint64_t top = 0; top < s.height; top += kTileDepth) {
    const uint64_t depth = Min(kTileDepth, s.height - top);
    if (!weights.Prepare(top, top + depth, rows)) return false;
    std::fill(rows + depth, rows + kTileDepth, rows[depth - 1]);
    for (uint64_t step = 0; step < steps; ++step) {
      DecodeAlongHeight(decoder, rows, depth, step, ahead, bytes);
      for (uint64_t i = 0; i * x.stretch < depth; ++i) {
        const auto& row = rows[i * x.stretch];
        for (size_t j = 0; j < kRun; ++j) {
          const F32 zero_points =
              kOffsets ? layout.At(row.zero_points, step, j) : Splat<F32>(-decoder.offset());
          table[i][j] = {layout.At(row.scales, step, j), Truncate(zero_points)};
        }
        scalings[i] = table[i];
      }
      for (size_t j = 0; j < kRun; j += kTileVectors) {
        AddTile<kOffsets>({bytes, scalings, j, top, depth}, x, group, totals, step * kRun + j);
      }
    }
  }
  totals.WriteOut(weights.last_factor);
  return true;
}

}  // namespace jaxcast::cpu::JAXCAST_SET::integers
