// Runs the CPU's products on the host under the sanitizers, in any instruction set.
//
// Reads jobs from standard input until it ends, and writes each result to standard output. A job
// is a Header, and then the arrays in the order of `sizes`. See test_simulated_products.py.
#include <cstdio>
#include <vector>

#include "cpu/sets.h"
#include "host.h"

using namespace jaxcast;

struct Header {
  Format element, scale;
  cpu::ProductShape shape;
  uint64_t set, threads;
  uint64_t sizes[5];  // the bytes of the elements, scales, zero points, tensor scales and rows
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

int main() {
  const auto sets = JAXCAST_IN_EACH_SET(Multiply);
  const FlushingSubnormals flushing;
  for (Header header; fread(&header, sizeof(header), 1, stdin) == 1;) {
    // Each array ends exactly where its elements do, so that the sanitizer sees any overrun.
    std::vector<std::vector<uint8_t>> arrays;
    for (const uint64_t size : header.sizes) {
      auto& array = arrays.emplace_back(size);
      if (size && fread(array.data(), 1, size, stdin) != size) return 1;
    }
    const cpu::ProductShape& shape = header.shape;
    std::vector<float> out(shape.batch * shape.rows * shape.outputs(), 1e30f);
    const cpu::Product product{header.element,
                               header.scale,
                               shape,
                               0,
                               arrays[0].data(),
                               arrays[1].data(),
                               arrays[2].data(),
                               arrays[3].data(),
                               reinterpret_cast<const float*>(arrays[4].data()),
                               out.data()};
    sets.begin()[header.set](product, PretendThreads(header.threads));
    fwrite(out.data(), sizeof(float), out.size(), stdout);
  }
}
