// Rounds float32 rows to int8 in blocks, to the very bits that `quantize` gives.
//
// XLA would take several passes for it, which cost more than a small model's product.
#include "cpu/tasks.h"

namespace jaxcast::cpu::JAXCAST_SET {
namespace {

int8_t NearestElement(float quotient) {
  constexpr float kShift = 0x1.8p23f;  // Adding this leaves no fraction.
  return static_cast<int8_t>(BitCast<int32_t>(quotient + kShift));
}

// The processor flushes subnormals, so this works in doubles. Returns the scale's bits.
__attribute__((noinline)) uint32_t RoundExtremeBlock(const uint8_t* in, uint64_t count,
                                                     uint32_t largest, int8_t* out) {
  std::fill(out, out + count, 0);
  if (largest > kFloat32.max_code) return 0x7FC00000;
  const double ideal = ValueOf(kFloat32, largest) / 127;
  const uint32_t code = ideal < 0x1p-126 ? static_cast<uint32_t>(std::nearbyint(ideal * 0x1p149))
                                         : BitCast<uint32_t>(static_cast<float>(ideal));
  for (uint64_t i = 0; code != 0 && i < count; ++i) {
    const double quotient = ValueAt(kFloat32, in, i) / ValueOf(kFloat32, code);
    out[i] = NearestElement(std::clamp(static_cast<float>(quotient), -128.0f, 127.0f));
  }
  return code;
}

JAXCAST_LOOP void RoundRow(const uint8_t* __restrict in, uint64_t length, uint64_t block,
                           int8_t* __restrict out, uint32_t* __restrict scales) {
  for (uint64_t left = length; left > 0;) {
    const uint64_t count = Min(block, left);
    int32_t largest = 0;
    for (uint64_t i = 0; i < count; ++i)
      largest = Max(largest, Load<int32_t>(in + 4 * i) & INT32_MAX);
    if (largest < (127 - 100) << 23 || largest >= 0x7F800000) {
      *scales++ = RoundExtremeBlock(in, count, largest, out);
    } else {
      const float scale = BitCast<float>(largest) / 127;
      for (uint64_t i = 0; i < count; ++i) out[i] = NearestElement(Load<float>(in + 4 * i) / scale);
      *scales++ = BitCast<uint32_t>(scale);
    }
    in += 4 * count, out += count, left -= count;
  }
}

}  // namespace

void RoundRows(const Product& p, const Threads& threads, int8_t* elements, uint32_t* scales) {
  const ProductShape& s = p.shape;
  ForEachRow(s, threads, [&](uint64_t row) {
    RoundRow(p.rows + 4 * row * s.inputs(), s.inputs(), s.row_block, elements + row * s.inputs(),
             scales + row * s.row_scales());
  });
}

}  // namespace jaxcast::cpu::JAXCAST_SET
