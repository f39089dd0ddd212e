#include "cpu/sources.h"

namespace jaxcast::cpu::JAXCAST_SET {

JAXCAST_LOOP void WidenToFloat32(const Format& format, const uint8_t* in, uint64_t count,
                                 void* out) {
  const uint64_t bits = format.stored_bits();
  WithSource(format, [=](const auto source) {
    for (uint64_t i = 0; i < count; i += kBytes) {
      const uint8_t* from = in + i * bits / 8;
      uint8_t padded[4 * kBytes];
      if (count - i < kBytes) {
        memset(padded, 0, sizeof(padded));
        memcpy(padded, from, ((count - i) * bits + 7) / 8);
        from = padded;
      }
      const Batch batch = source.Read(from);
      JAXCAST_UNROLL
      for (size_t j = 0; j < 4; ++j)
        Store(static_cast<uint8_t*>(out) + 4 * i + j * kBytes, batch[j]);
    }
  });
}

}  // namespace jaxcast::cpu::JAXCAST_SET
