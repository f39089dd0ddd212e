// The CUDA kernels, and the choice among them. Tests also compile this file for the host.
#pragma once

#include "core/convert.h"
#include "cuda/hardware.h"
#include "core/fast.h"
#include "core/buffer_cast.h"

namespace jaxcast::cuda {

constexpr uint32_t kThreads = 256;

// A thread's share. Eight elements of N bits are N bytes, so threads never share a byte.
constexpr int kGroup = 8;

template <int kBits>
struct alignas(kBits < 16 ? kBits : 16) Group {
  using Unit = Storage<kBits == 2 ? 16 : kBits == 64 ? 64 : 32>;
  static constexpr int kPerUnit = kWidth<Unit> / kBits;
  Unit units[kGroup / kPerUnit];

  JAXCAST_INLINE Storage<kBits> Get(int i) const {
    return (units[i / kPerUnit] >> (i % kPerUnit * kBits)) & (~uint64_t{0} >> (64 - kBits));
  }
  JAXCAST_INLINE void Add(int i, Unit code) {
    units[i / kPerUnit] |= code << (i % kPerUnit * kBits);
  }
};

__device__ inline uint64_t ThreadIndex() { return uint64_t{blockIdx.x} * kThreads + threadIdx.x; }

// Whole, aligned groups, with vector loads and stores.
template <int kIn, int kOut, class Op>
__global__ void CastGroups(const Group<kIn>* __restrict__ in, Group<kOut>* __restrict__ out,
                           uint64_t groups, Noise noise, Op op) {
  const uint64_t group = ThreadIndex();
  if (group >= groups) return;
  const Group<kIn> source = in[group];
  Group<kOut> result{};
  if constexpr (std::is_same_v<Op, General<uint32_t>> || std::is_same_v<Op, General<uint64_t>>) {
    uint32_t bits[kGroup] = {};
    if (noise.words) noise.Fill(group * kGroup, kGroup, bits);
#pragma unroll
    for (int i = 0; i < kGroup; ++i) result.Add(i, op(source.Get(i), bits[i]));
  } else {
    const auto widen = [&](int i) { return uint32_t{source.Get(i)} << (32 - kIn); };
#pragma unroll
    for (int i = 0; i < kGroup; i += 2) {
      if constexpr (std::is_invocable_v<Op, float, float>) {
        result.Add(i, op(BitCast<float>(widen(i)), BitCast<float>(widen(i + 1))));
      } else {
        result.Add(i, uint8_t(op(widen(i))) | uint8_t(op(widen(i + 1))) << kOut);
      }
    }
  }
  out[group] = result;
}

JAXCAST_INLINE uint64_t ElementsPerThread(const Format& target) {
  return target.stored_bits() < 8 ? 8 / target.bits : 1;
}

// The elements from `begin` on, a byte at a time: tails, and buffers that are not aligned.
__global__ void CastBytes(BufferCast work, uint64_t begin, General<uint64_t> op) {
  const uint64_t in_bits = work.cast.source.stored_bits(),
                 out_bits = work.cast.target.stored_bits();
  const uint64_t share = ElementsPerThread(work.cast.target), first = begin + ThreadIndex() * share;
  if (first >= work.count) return;
  uint64_t result = 0;
  for (uint64_t i = first; i < Min(first + share, work.count); ++i) {
    uint64_t code = 0;
    for (uint64_t bit = 0; bit < in_bits; bit += 8) {
      code |= uint64_t{work.in[(i * in_bits + bit) / 8]} << bit;
    }
    uint32_t bits = 0;
    if (work.noise.words) work.noise.Fill(i, 1, &bits);
    code = (code >> (i * in_bits % 8)) & work.cast.source.code_mask();
    result |= op(code, bits) << ((i - first) * out_bits);
  }
  for (uint64_t bit = 0; bit < out_bits; bit += 8) {
    work.out[(first * out_bits + bit) / 8] = static_cast<uint8_t>(result >> bit);
  }
}

// Launches the kernel for whole groups, and returns how many elements that covers.
template <int kIn, int kOut, class Launch>
uint64_t LaunchGroups(const BufferCast& work, Launch& launch) {
  const uint64_t groups = work.count / kGroup;
  if (groups == 0 || reinterpret_cast<uintptr_t>(work.in) % alignof(Group<kIn>) != 0 ||
      reinterpret_cast<uintptr_t>(work.out) % alignof(Group<kOut>) != 0) {
    return 0;
  }
  const auto run = [&](auto op) {
    launch(CastGroups<kIn, kOut, decltype(op)>, groups,
           reinterpret_cast<const Group<kIn>*>(work.in), reinterpret_cast<Group<kOut>*>(work.out),
           groups, work.noise, op);
  };
  const Cast& cast = work.cast;
  const uint64_t covered = groups * kGroup;
  if constexpr (kIn == 16 || kIn == 32) {
    if constexpr (kOut == 16) {
      if (To16Bits<true>::Applies(cast)) return run(To16Bits<true>(cast)), covered;
      if (To16Bits<false>::Applies(cast)) return run(To16Bits<false>(cast)), covered;
    }
    if constexpr (kOut == 8) {
      if (To8Bits<__NV_E4M3>::Applies(cast)) return run(To8Bits<__NV_E4M3>(cast)), covered;
      if (To8Bits<__NV_E5M2>::Applies(cast)) return run(To8Bits<__NV_E5M2>(cast)), covered;
    }
    if constexpr (kOut <= 8) {
      if (WithFastPath(cast, run)) return covered;
    }
  }
  return run(General<Storage<kIn == 64 || kOut == 64 ? 64 : 32>>(cast)), covered;
}

// `launch(kernel, threads, arguments...)` must start at least that many threads, in blocks of
// `kThreads`.
template <class Launch>
void LaunchCast(const BufferCast& work, Launch& launch) {
  uint64_t done = 0;
  WithWidth(work.cast.source.stored_bits(), [&](auto in) {
    WithWidth(work.cast.target.stored_bits(), [&](auto out) {
      done = LaunchGroups<decltype(in)::value, decltype(out)::value>(work, launch);
    });
  });
  if (done == work.count) return;
  const uint64_t share = ElementsPerThread(work.cast.target);
  launch(CastBytes, (work.count - done + share - 1) / share, work, done,
         General<uint64_t>(work.cast));
}

}  // namespace jaxcast::cuda
