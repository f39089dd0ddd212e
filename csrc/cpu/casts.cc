// The CPU's casts. A fast one reads its source as float32, and rounds that with a class of
// targets.h. All others are left to general_cast.cc.
#include "cpu/sets.h"
#include "cpu/targets.h"

namespace jaxcast::cpu::JAXCAST_SET {

void CastGenerally(const BufferCast& work, uint64_t begin, uint64_t end);

namespace {

// Stores a batch of codes, which arrive in 16-bit lanes.
void StoreCodes(U16 first, U16 second, int bits, uint8_t* out) {
  if (bits == 16) return Store(out, first), Store(out + kBytes, second);
  const U8 bytes = Narrow(first, second);
  if (bits == 8) return Store(out, bytes);
  const auto join_neighbours = [](U8 codes, int width) {
    return Narrow((U16(codes) | U16(codes) >> (8 - width)) & 0xFF, U16{});
  };
  const U8 pairs = join_neighbours(bytes, bits);
  if (bits == 4) return void(memcpy(out, &pairs, kBytes / 2));
  const U8 fours = join_neighbours(pairs, 4);
  memcpy(out, &fours, kBytes / 4);
}

void StoreCodes(Pair<I32> first, Pair<I32> second, int, uint8_t* out) {
  Store(out, first[0]), Store(out + kBytes, first[1]);
  Store(out + 2 * kBytes, second[0]), Store(out + 3 * kBytes, second[1]);
}

// Casts whole batches. `noise` is read only by a stochastic cast.
template <class Source, class Target>
JAXCAST_LOOP void CastBatches(const Target& shared, const uint8_t* in, const uint32_t* noise,
                              uint64_t count, int out_bits, uint8_t* out) {
  const Target target = shared;  // a copy that the stores cannot alias, so it stays in registers
  constexpr size_t kStride = kBytes * Source::kBits / 8;
  for (uint64_t i = 0; i < count; i += kBytes, in += kStride, out += kBytes / 8 * out_bits) {
    JAXCAST_UNROLL
    for (size_t line = 0; line < kStride; line += 64)
      Prefetch(in, line + kTile * Source::kBits / 8);
    if constexpr (Source::kBits == 16 && std::is_invocable_v<Target, U16>) {
      StoreCodes(target(Load<U16>(in)), target(Load<U16>(in + kBytes)), out_bits, out);
    } else {
      const Batch x = Source{}.Read(in);
      const Batch bits = Float32Source{}.Read(reinterpret_cast<const uint8_t*>(noise + i));
      StoreCodes(target({x[0], x[1]}, {bits[0], bits[1]}), target({x[2], x[3]}, {bits[2], bits[3]}),
                 out_bits, out);
    }
  }
}

// An int32 is rounded to odd on the way. A float of up to 16 bits cannot tell, unless the rounding
// is stochastic.
struct OddInt32Source {
  static constexpr int kBits = 32;

  static bool Applies(const Cast& cast) {
    return cast.source.kind == Kind::kSigned && cast.source.bits == 32 && cast.target.is_float() &&
           cast.modes.rounding != Rounding::kStochastic;
  }

  Batch Read(const uint8_t* in) const {
    Batch batch = Float32Source{}.Read(in);
    JAXCAST_UNROLL
    for (U32& x : batch) {
      // float32 holds any integer below 2^24, and any multiple of 256.
      const I32 is_large = I32(x + 0x81000000) > INT32_MIN + (1 << 25);  // as one signed comparison
      const U32 low_bits = U32(is_large) & 0xFF;
      x = U32(ToFloat(I32((x | ((x & low_bits) + low_bits)) & ~low_bits)));
    }
    return batch;
  }
};

template <class Target>
void CastTile(const Cast& cast, const Target& target, const uint8_t* in, const uint32_t* noise,
              uint64_t count, uint8_t* out) {
  const int bits = cast.target.stored_bits();
  if (IsFloat32(cast.source))
    return CastBatches<Float32Source>(target, in, noise, count, bits, out);
  if (IsBfloat16(cast.source))
    return CastBatches<Bfloat16Source>(target, in, noise, count, bits, out);
  if (cast.source.bits == 32)
    return CastBatches<OddInt32Source>(target, in, noise, count, bits, out);
  alignas(64) float wide[kTile];
  WidenToFloat32(cast.source, in, count, wide);
  CastBatches<Float32Source>(target, reinterpret_cast<const uint8_t*>(wide), noise, count, bits,
                             out);
}

// Calls `cast_tile(in, first, count, out)` on whole batches. The last few elements go through
// buffers, so that nothing outside the arrays is touched.
template <class CastTile>
void InTiles(const BufferCast& work, uint64_t begin, uint64_t end, uint64_t tile,
             CastTile cast_tile) {
  const uint64_t in_bits = work.cast.source.stored_bits(),
                 out_bits = work.cast.target.stored_bits();
  const uint64_t rest = (end - begin) % kBytes, last = end - rest;
  for (uint64_t first = begin; first < last; first += tile) {
    cast_tile(work.in + first / 8 * in_bits, first, Min(tile, last - first),
              work.out + first / 8 * out_bits);
  }
  if (rest == 0) return;
  alignas(64) uint8_t in[4 * kBytes] = {}, out[4 * kBytes];
  memcpy(in, work.in + last / 8 * in_bits, DivideUp(rest * in_bits, 8));
  cast_tile(in, last, kBytes, out);
  memcpy(work.out + last / 8 * out_bits, out, DivideUp(rest * out_bits, 8));
}

// Whether the result is the source's value as float32, NaN and infinity included.
bool OnlyWidens(const Cast& cast) {
  return IsFloat32(cast.target) && cast.modes.infinite_limit == float32::kInfinity &&
         (cast.modes.nan_code & float32::kMagnitudeMask) > float32::kInfinity;
}

}  // namespace

bool IsFast(const Cast& cast) {
  const auto nothing = [](const auto&) {};
  if (WithSource(cast.source, nothing)) return OnlyWidens(cast) || WithTarget(cast, nothing);
  return OddInt32Source::Applies(cast) && WithTarget(cast, nothing);
}

void CastRange(const BufferCast& work, uint64_t begin, uint64_t end) {
  const Cast& cast = work.cast;
  if (!IsFast(cast)) return CastGenerally(work, begin, end);
  if (OnlyWidens(cast)) {
    return InTiles(work, begin, end, end - begin,
                   [&](auto* in, uint64_t, uint64_t count, uint8_t* out) {
                     WidenToFloat32(cast.source, in, count, out);
                   });
  }
  WithTarget(cast, [&](const auto& target) {
    alignas(64) uint32_t noise[kTile] = {};
    InTiles(work, begin, end, kTile, [&](auto* in, uint64_t first, uint64_t count, uint8_t* out) {
      if (work.noise.words) work.noise.Fill(first, Min(count, end - first), noise);
      CastTile(cast, target, in, noise, count, out);
    });
  });
}

}  // namespace jaxcast::cpu::JAXCAST_SET
