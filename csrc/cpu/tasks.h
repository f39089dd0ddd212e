// Splits a product into tasks, and writes out a task's sums.
#pragma once

#include "cpu/simd_products.h"
#include "cpu/weights.h"

namespace jaxcast::cpu::JAXCAST_SET {

// The vectors of outputs in a tile. Their sums for a few rows fill the registers.
constexpr size_t kTileVectors = kRegisters / 8;

// The rows that one task takes. Each task decodes its weights anew, so it should have many.
constexpr uint64_t kMostRows = 256;

// Calls `work(region, group)` so that every output is covered once. The order of each output's sum
// does not depend on the number of threads. A region's first column is a multiple of `step`.
template <class Work>
void InTasks(const Product& p, uint64_t step, const Threads& threads, Work work) {
  // A thread is worth waking for this many weights, times the rows.
  constexpr uint64_t kWorkPerThread = 1 << 15;
  const ProductShape& s = p.shape;
  std::vector<Group> pieces;
  uint64_t rows = 0, most_rows = 0;
  for (const Group& group : p.groups) {
    const uint64_t size = DivideUp(group.rows, DivideUp(group.rows, kMostRows));
    for (uint64_t done = 0; done < group.rows; done += size) {
      pieces.push_back({group.matrix, group.first_row + done, Min(size, group.rows - done)});
    }
    rows += group.rows, most_rows = Max(most_rows, size);
  }
  const uint64_t workers =
      std::clamp<uint64_t>(rows * s.height * s.width / kWorkPerThread, 1, threads.count());

  // Weights stored as [out, in] go in panels, and the others in strips of columns. Wide strips read
  // memory best, but their sums must stay in a cache: for one row, in the first level.
  const uint64_t cached_sums = most_rows == 1 ? 4096 : 32768;
  const uint64_t strips = workers * DivideUp(s.width * most_rows, workers * cached_sums);
  const uint64_t panels = workers * DivideUp(s.height, workers * kPanelRows);
  const uint64_t unit = !s.sums_width ? step : most_rows == 1 ? 4 : kTileVectors * kLanes;
  const uint64_t units = DivideUp(s.outputs(), unit),
                 shares = Min(s.sums_width ? panels : strips, units);
  threads.Run(pieces.size() * shares, workers, [&](uint64_t task) {
    const Group& piece = pieces[task / shares];
    const uint64_t begin = task % shares * units / shares * unit;
    const uint64_t end = Min((task % shares + 1) * units / shares * unit, s.outputs());
    work(s.sums_width ? Region{p, piece.matrix, begin, end, 0, s.width}
                      : Region{p, piece.matrix, 0, s.height, begin, end},
         piece);
  });
}

// Calls `work(row)` for each row, on several threads if there are many.
template <class Work>
void ForEachRow(const ProductShape& s, const Threads& threads, Work work) {
  const uint64_t bunch = DivideUp(4096, s.inputs());
  threads.Run(DivideUp(s.rows, bunch), threads.count(), [&](uint64_t task) {
    for (uint64_t row = task * bunch; row < Min(s.rows, (task + 1) * bunch); ++row) work(row);
  });
}

// How far ahead to prefetch in a panel's rows, in bytes. Short rows are too short for that, and so
// fetch the next panel's.
inline uint64_t AheadInPanel(const Region& region) {
  const uint64_t row = region.product.shape.width * region.product.element.stored_bits() / 8;
  return row <= 2048 ? (region.bottom - region.top) * row : 512;
}

// The sums of a task, for each of its rows. For weights stored as [in, out], they are in the
// decoder's order.
template <size_t kRun>
class Totals {
 public:
  Totals(const Region& region, const Group& group)
      : stride(Vectors(region)), region_(region), group_(group), sums_(group.rows * stride) {
    std::fill_n(sums_.get(), group.rows * stride, F32{});
  }

  F32* at(uint64_t row, uint64_t vector) { return &sums_[row * stride + vector]; }

  JAXCAST_LOOP void WriteOut(float factor) {
    const ProductShape& s = region_.product.shape;
    const uint64_t first = s.sums_width ? region_.top : region_.left;
    const uint64_t count = (s.sums_width ? region_.bottom : region_.right) - first;
    for (uint64_t m = 0; m < group_.rows; ++m) {
      float* __restrict out = region_.product.out + (group_.first_row + m) * s.outputs() + first;
      float* __restrict sums = reinterpret_cast<float*>(at(m, 0));
      for (uint64_t i = 0; !s.sums_width && i < count; i += kRun * kLanes)
        PutInOrder<kRun>(sums + i);
      for (uint64_t i = 0; i < count; ++i) out[i] = sums[i] * factor;
    }
  }

  const uint64_t stride;  // the vectors from one row's sums to the next

 private:
  static uint64_t Vectors(const Region& region) {
    if (region.product.shape.sums_width) return kPanelRows / kLanes;
    // One more, since a power of two would put all rows in one set of the cache.
    return DivideUp(region.right - region.left, kRun * kLanes) * kRun + 1;
  }

  const Region& region_;
  const Group& group_;
  Scratch<F32> sums_;
};

// Calls `run(first, size)` for bunches of up to `kMost` rows, whose size is a constant. They are as
// equal as can be, since a small bunch has too few sums to keep the processor busy.
template <int kMost, class Run>
void InBunches(uint64_t rows, Run run) {
  for (uint64_t first = 0; first < rows;) {
    const uint64_t left = rows - first, size = left >= 2 * kMost ? kMost
                                               : left > kMost    ? left / 2
                                                                 : left;
    Specialize<1, 2, 3, 4, 5, 6>(size, [&](auto constant) {
      if constexpr (constant() <= kMost) run(first, constant);
    });
    first += size;
  }
}

}  // namespace jaxcast::cpu::JAXCAST_SET
