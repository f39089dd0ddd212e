// Runs the CPU's products on the host under the sanitizers, in any instruction set.
//
// Reads jobs from standard input until it ends, and writes each result to standard output. A job
// is a Header, and then the arrays in the order of `sizes`. See test_simulated_products.py.
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "cpu/sets.h"
#include "host.h"

using namespace jaxcast;

struct Header {
  Format element, scale;
  cpu::ProductShape shape;
  uint64_t set, threads;
  uint64_t must_take_integers;
  // The bytes of the elements, scales, zero points, tensor scales, rows, rows' scales, indices of
  // matrices and sizes of groups.
  uint64_t sizes[8];
};

// Runs the tasks one at a time, last first.
struct PretendThreads : cpu::Threads {
  explicit PretendThreads(uint64_t threads) : threads(threads) {}
  uint64_t count() const override { return threads; }
  void Run(uint64_t tasks, uint64_t, const std::function<void(uint64_t)>& task) const override {
    while (tasks > 0) task(--tasks);
  }
  uint64_t threads;
};

void Refuse(const cpu::Product&, const cpu::Threads&) {
  fputs("The product was left to the kernel for floats.\n", stderr);
  exit(1);
}

int main() {
  const auto sets = JAXCAST_IN_EACH_SET(kProducts);
  const FlushingSubnormals flushing;
  for (Header header; fread(&header, sizeof(header), 1, stdin) == 1;) {
    // Each array ends exactly where its elements do, so that the sanitizer sees any overrun.
    std::vector<std::vector<uint8_t>> arrays;
    for (const uint64_t size : header.sizes) {
      auto& array = arrays.emplace_back(size);
      if (size && fread(array.data(), 1, size, stdin) != size) return 1;
    }
    const cpu::ProductShape& shape = header.shape;
    std::vector<float> out(shape.results(), 1e30f);
    const auto integers = [&](int i) { return reinterpret_cast<const int32_t*>(arrays[i].data()); };
    const cpu::Product product{header.element,
                               header.scale,
                               shape,
                               cpu::GroupsOf(shape, integers(6), integers(7)),
                               arrays[0].data(),
                               arrays[1].data(),
                               arrays[2].data(),
                               arrays[3].data(),
                               arrays[4].data(),
                               arrays[5].data(),
                               out.data()};
    cpu::ProductKernels kernels = sets.begin()[header.set];
    if (header.must_take_integers) kernels.in_floats = Refuse;
    kernels.Multiply(product, PretendThreads(header.threads));
    fwrite(out.data(), sizeof(float), out.size(), stdout);
  }
}
