// Runs the real CUDA kernels, and the CPU's loops, on the host under the sanitizers.
//
// Reads jobs from standard input until it ends, and writes each result to standard output.
// A job is a Header, the input's bytes, and the noise's words. See test_simulated_kernels.py.
#include <dlfcn.h>
#include <sys/mman.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "cpu/sets.h"
#include "host.h"

#ifdef JAXCAST_SIMULATE_CUDA
// As much of CUDA as the kernels use. The headers define __global__ and __device__ as nothing.
#include <cuda_runtime.h>
static struct {
  uint32_t x;
} blockIdx, threadIdx;

#include "cuda/kernels.h"
#endif

using namespace jaxcast;

// Each of the CPU's instruction sets has a number, from kFirstSet on.
enum Engine : uint64_t { kCuda, kCudaBackwards, kPtx, kFirstSet };

struct Header {
  Cast cast;
  Engine engine;
  uint64_t skipped;  // elements before the given ones: they exist, but are not looked at
  uint64_t count;    // the given elements
  uint64_t in_offset, out_offset;  // bytes by which the buffers are misaligned
  uint64_t noise_words, row_size;
};

#ifdef JAXCAST_SIMULATE_CUDA
struct HostLauncher {
  bool backwards;
  uint64_t most_blocks;  // only the last so many blocks run

  template <class Kernel, class... Arguments>
  void operator()(Kernel kernel, uint64_t threads, Arguments... arguments) const {
    const uint64_t blocks = (threads + cuda::kThreads - 1) / cuda::kThreads;
    const uint64_t begin = (blocks - Min(blocks, most_blocks)) * cuda::kThreads;
    const uint64_t end = blocks * cuda::kThreads;
    for (uint64_t i = begin; i < end; ++i) {
      const uint64_t thread = backwards ? end - 1 - (i - begin) : i;
      blockIdx.x = thread / cuda::kThreads;
      threadIdx.x = thread % cuda::kThreads;
      kernel(arguments...);
    }
  }
};

// Runs nothing, but prints each launch: the kernel, its threads, and its arguments.
struct PrintingLauncher {
  template <class Kernel, class... Arguments>
  void operator()(Kernel kernel, uint64_t threads, Arguments... arguments) const {
    Dl_info symbol;
    if (!dladdr(reinterpret_cast<void*>(kernel), &symbol)) abort();
    printf("%s %lu", symbol.dli_sname, threads);
    (PrintBytes(reinterpret_cast<const uint8_t*>(&arguments), sizeof(arguments)), ...);
    printf(";");
  }

  static void PrintBytes(const uint8_t* bytes, size_t size) {
    printf(" ");
    for (size_t i = 0; i < size; ++i) printf("%02x", bytes[i]);
  }
};

// Where tests/ptx puts its buffers.
template <class T>
T* DeviceAddress(uint64_t buffer, uint64_t offset) {
  return reinterpret_cast<T*>(((buffer + 1) << 40) + offset);
}

void RunCuda(const Header& header, BufferCast job) {
  if (header.engine != kPtx) {
    HostLauncher launch{header.engine == kCudaBackwards, header.count / cuda::kThreads + 2};
    cuda::LaunchCast(job, launch);
    return;
  }
  job.in = DeviceAddress<uint8_t>(0, header.in_offset);
  job.out = DeviceAddress<uint8_t>(1, header.out_offset);
  if (job.noise.words) job.noise.words = DeviceAddress<uint32_t>(2, 0);
  PrintingLauncher launch;
  cuda::LaunchCast(job, launch);
  printf("\n");
}
#else
void RunCuda(const Header&, BufferCast) { abort(); }
#endif

void RunOnCpu(const Header& header, const BufferCast& job) {
  const auto sets = JAXCAST_IN_EACH_SET(CastRange);
  const FlushingSubnormals flushing;
  sets.begin()[header.engine - kFirstSet](job, header.skipped, job.count);
}

// A buffer that ends exactly where its elements do, so that the sanitizer sees any overrun.
// With skipped elements it is a mapping instead, whose untouched pages cost nothing.
class Buffer {
 public:
  Buffer(const Header& header, uint64_t bits, uint64_t offset)
      : size_((header.count * bits + 7) / 8), skipped_(header.skipped * bits / 8), offset_(offset) {
    const uint64_t total = offset + skipped_ + size_;
    if (skipped_) {
      base_ = mmap(nullptr, total, PROT_READ | PROT_WRITE,
                   MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    }
    if (skipped_ ? base_ == MAP_FAILED : posix_memalign(&base_, 64, total) != 0) abort();
  }
  ~Buffer() { skipped_ ? void(munmap(base_, offset_ + skipped_ + size_)) : free(base_); }

  uint8_t* start() const { return static_cast<uint8_t*>(base_) + offset_; }
  uint8_t* given() const { return start() + skipped_; }
  uint64_t size() const { return size_; }

 private:
  void* base_ = nullptr;
  uint64_t size_, skipped_, offset_;
};

int main() {
  for (Header header; fread(&header, sizeof(header), 1, stdin) == 1;) {
    const Buffer in(header, header.cast.source.stored_bits(), header.in_offset);
    const Buffer out(header, header.cast.target.stored_bits(), header.out_offset);
    std::vector<uint32_t> words(header.noise_words);
    if (fread(in.given(), 1, in.size(), stdin) != in.size()) return 1;
    if (!words.empty() && fread(words.data(), 4, words.size(), stdin) != words.size()) return 1;
    memset(out.given(), header.engine == kCuda ? 0xFF : 0x5A, out.size());

    const Noise noise{words.empty() ? nullptr : words.data(), header.row_size};
    BufferCast job{header.cast, in.start(), out.start(), header.skipped + header.count, noise};
    header.engine < kFirstSet ? RunCuda(header, job) : RunOnCpu(header, job);
    if (header.engine != kPtx) fwrite(out.given(), 1, out.size(), stdout);
  }
}
