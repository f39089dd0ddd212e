// The general cast. A tile of elements is unpacked to words, cast, and packed again, so that each
// stage is a simple loop that the compiler vectorises.
#include "core/convert.h"
#include "cpu/sets.h"
#include "cpu/simd.h"

namespace jaxcast::cpu::JAXCAST_SET {
namespace {

template <class Loop>
JAXCAST_LOOP void Apart(Loop loop) {
  loop();
}

template <class T>
T LoadElement(const uint8_t* elements, size_t i) {
  return Load<T>(elements + i * sizeof(T));
}

template <int kBits, class Word>
void Unpack(const uint8_t* __restrict in, uint32_t count, Word* __restrict words) {
  if constexpr (kBits < 8) {
    // Spread each byte's elements over as many bytes, which the 8-bit loop then widens.
    constexpr size_t kPerByte = 8 / kBits;
    Storage<8 * kPerByte> spread[kTile / kPerByte];
    for (size_t i = 0; i < (count + kPerByte - 1) / kPerByte; ++i) {
      spread[i] = 0;
      for (size_t j = 0; j < kPerByte; ++j) {
        spread[i] |= ((in[i] >> (j * kBits)) & ((1 << kBits) - 1)) << (j * 8);
      }
    }
    Unpack<8>(reinterpret_cast<const uint8_t*>(spread), count, words);
  } else {
    for (size_t i = 0; i < count; ++i)
      words[i] = static_cast<Word>(LoadElement<Storage<kBits>>(in, i));
  }
}

template <int kBits, class Word>
void Pack(const Word* __restrict words, uint32_t count, uint8_t* __restrict out) {
  if constexpr (kBits < 8) {
    constexpr size_t kPerByte = 8 / kBits;
    alignas(64) uint8_t bytes[kTile + kPerByte];
    Pack<8>(words, count, bytes);
    memset(bytes + count, 0, kPerByte);
    for (size_t i = 0; i < (count + kPerByte - 1) / kPerByte; ++i) {
      Storage<8 * kPerByte> spread = LoadElement<Storage<8 * kPerByte>>(bytes, i), packed = 0;
      for (size_t j = 0; j < kPerByte; ++j) packed |= spread >> (j * (8 - kBits));
      out[i] = static_cast<uint8_t>(packed);
    }
  } else {
    for (size_t i = 0; i < count; ++i) {
      const auto element = static_cast<Storage<kBits>>(words[i]);
      memcpy(out + i * sizeof(element), &element, sizeof(element));
    }
  }
}

template <class Word>
void LoadTile(const BufferCast& work, uint64_t first, uint32_t count, Word* words,
              uint32_t* noise) {
  WithWidth(work.cast.source.stored_bits(), [&](auto bits) {
    Apart([=, in = work.in] { Unpack<bits()>(in + first / 8 * bits(), count, words); });
  });
  if (work.noise.words) Apart([=, source = work.noise] { source.Fill(first, count, noise); });
}

template <class Word>
void StoreTile(const BufferCast& work, uint64_t first, uint32_t count, const Word* words) {
  WithWidth(work.cast.target.stored_bits(), [&](auto bits) {
    Apart([=, out = work.out] { Pack<bits()>(words, count, out + first / 8 * bits()); });
  });
}

template <class Word, class Op>
void CastTiles(const BufferCast& work, uint64_t begin, uint64_t end, const Op& op) {
  alignas(64) Word words[kTile];
  alignas(64) uint32_t noise[kTile] = {};
  for (uint64_t first = begin; first < end; first += kTile) {
    const auto count = static_cast<uint32_t>(Min<uint64_t>(kTile, end - first));
    LoadTile(work, first, count, words, noise);
    Apart([&words, &noise, &op, count] {
      const Op local = op;  // a copy that the stores cannot alias, so it stays in registers
      for (size_t i = 0, n = count; i < n; ++i) words[i] = local(words[i], noise[i]);
    });
    StoreTile(work, first, count, words);
  }
}

template <class Source, class Target>
void CastInMode(const BufferCast& work, uint64_t begin, uint64_t end) {
  using R = Rounding;
  using Word = typename Source::Word;
  const Source source(work.cast.source);
  const Target target(work.cast);
  Specialize<R::kNearestEven, R::kNearestAway, R::kTowardZero, R::kUp, R::kDown, R::kToOdd,
             R::kStochastic>(work.cast.modes.rounding, [&](auto rounding) {
    CastTiles<Word>(work, begin, end, [=](Word code, uint32_t noise) {
      return target.Encode(source.Decode(code), rounding(), noise);
    });
  });
}

template <class Source>
void CastFrom(const BufferCast& work, uint64_t begin, uint64_t end) {
  using Word = typename Source::Word;
  if (work.cast.target.is_float()) return CastInMode<Source, FloatTarget<Word>>(work, begin, end);
  if (work.cast.target.kind == Kind::kBool) {
    return CastInMode<Source, BoolTarget<Word>>(work, begin, end);
  }
  CastInMode<Source, IntegerTarget<Word>>(work, begin, end);
}

}  // namespace

void CastGenerally(const BufferCast& work, uint64_t begin, uint64_t end) {
  if (work.needs_64_bits()) {
    if (work.cast.source.is_float()) return CastFrom<FloatSource<uint64_t>>(work, begin, end);
    return CastFrom<IntegerSource<uint64_t>>(work, begin, end);
  }
  if (work.cast.source.is_float()) return CastFrom<FloatSource<uint32_t>>(work, begin, end);
  CastFrom<IntegerSource<uint32_t>>(work, begin, end);
}

}  // namespace jaxcast::cpu::JAXCAST_SET
