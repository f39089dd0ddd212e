// Formats and modes as run-time data. jaxcast/_backends/custom_call.py fills these structs in.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#define JAXCAST_INLINE __host__ __device__ __forceinline__
#else
// The CPU's kernels are compiled for several instruction sets, which must not share one copy.
#define JAXCAST_INLINE inline __attribute__((always_inline))
#endif

namespace jaxcast {

// The float kinds say which codes are not numbers; see `Float` in jaxcast/_formats/formats.py.
enum class Kind : uint64_t { kBool, kUnsigned, kSigned, kIeee, kFn, kFnuz, kFnu, kNone, kPositive };

enum class Rounding : uint64_t {
  kNearestEven,
  kNearestAway,
  kTowardZero,
  kUp,
  kDown,
  kToOdd,
  kStochastic,
};

enum class Overflow : uint64_t { kSaturate, kSaturateKeepInf, kWrap, kNonfinite };

struct Format {
  Kind kind;
  uint64_t bits;           // 8 for bool
  uint64_t mantissa_bits;  // floats only
  uint64_t bias;           // floats only
  uint64_t max_code;       // of the largest finite value

  JAXCAST_INLINE bool is_float() const { return kind >= Kind::kIeee; }
  JAXCAST_INLINE bool has_zero() const { return kind != Kind::kFnu; }
  JAXCAST_INLINE bool is_signed() const {
    return kind >= Kind::kSigned && has_zero() && kind != Kind::kPositive;
  }
  JAXCAST_INLINE uint64_t stored_bits() const { return bits == 6 ? 8 : bits; }
  JAXCAST_INLINE uint64_t code_mask() const { return ~uint64_t{0} >> (64 - bits); }
  JAXCAST_INLINE uint64_t sign_bit() const { return uint64_t{is_signed()} << (bits - 1); }
  JAXCAST_INLINE int min_exponent() const { return int{has_zero()} - static_cast<int>(bias); }
  JAXCAST_INLINE int max_exponent() const {
    return static_cast<int>(max_code >> mantissa_bits) - static_cast<int>(bias);
  }
  // float32, or bfloat16, which is its upper half.
  JAXCAST_INLINE bool is_float32_prefix() const { return kind == Kind::kIeee && bias == 127; }
};

struct Modes {
  Rounding rounding;
  Overflow overflow;
  uint64_t nan_code;  // what NaN inputs become
  // For a float target, the codes without sign of what lies beyond its range.
  uint64_t positive_limit;
  uint64_t negative_limit;
  uint64_t infinite_limit;
};

struct Cast {
  Format source;
  Format target;
  Modes modes;
};

template <class Word>
constexpr int kWidth = 8 * sizeof(Word);

template <class Word>
using Signed = std::make_signed_t<Word>;

template <class T>
JAXCAST_INLINE T Min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
JAXCAST_INLINE T Max(T a, T b) {
  return a < b ? b : a;
}

template <class To, class From>
JAXCAST_INLINE To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

// Shifts that give zero for any distance outside the word, negative ones included.
template <class Word>
JAXCAST_INLINE Word ShiftLeft(Word x, Signed<Word> distance) {
  const Word keep = -Word{static_cast<Word>(distance) < Word{kWidth<Word>}};
  return (x << (distance & (kWidth<Word> - 1))) & keep;
}

template <class Word>
JAXCAST_INLINE Word ShiftRight(Word x, Signed<Word> distance) {
  const Word keep = -Word{static_cast<Word>(distance) < Word{kWidth<Word>}};
  return (x >> (distance & (kWidth<Word> - 1))) & keep;
}

// `?:` through a mask. Compilers keep this free of branches, so loops over it vectorise.
template <class Word>
JAXCAST_INLINE Word Select(bool condition, Word yes, Word no) {
  return no ^ ((yes ^ no) & -Word{condition});
}

}  // namespace jaxcast
