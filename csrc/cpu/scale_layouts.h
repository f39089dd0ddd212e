// Two ways to lay out a row's scales, so that each decoded vector finds its own.
#pragma once

#include "cpu/region.h"
#include "cpu/scratch.h"

namespace jaxcast::cpu::JAXCAST_SET {

// Puts whole steps of numbers into a decoder's order.
template <size_t kRun>
void Interleave(const float* __restrict in, uint64_t steps, float* __restrict out) {
  for (uint64_t step = 0; step < steps; ++step, in += kRun * kLanes, out += kRun * kLanes) {
    for (size_t lane = 0; lane < kLanes; ++lane) {
      JAXCAST_UNROLL
      for (size_t j = 0; j < kRun; ++j) out[j * kLanes + lane] = in[lane * kRun + j];
    }
  }
}

// Takes one step of numbers out of a decoder's order.
template <size_t kRun>
void PutInOrder(float* __restrict numbers) {
  float step[kRun * kLanes];
  memcpy(step, numbers, sizeof(step));
  for (size_t lane = 0; lane < kLanes; ++lane) {
    JAXCAST_UNROLL
    for (size_t j = 0; j < kRun; ++j) numbers[lane * kRun + j] = step[j * kLanes + lane];
  }
}

// For blocks that hold whole runs: each lane picks its block's scale.
template <size_t kRun>
class ScalePerLane {
 public:
  static bool Applies(const ProductShape& s) {
    return s.block_width % kRun == 0 || s.block_width >= s.width;
  }

  explicit ScalePerLane(const ProductShape& s) : steps_(DivideUp(s.width, kRun * kLanes)) {
    uint64_t column = 0, block = 0, block_end = s.block_width;
    for (uint64_t i = 0; column < s.width; ++i) {
      Step& step = steps_[i];
      for (size_t lane = 0; lane < kLanes; ++lane, column += kRun) {
        if (column >= block_end && column < s.width) ++block, block_end += s.block_width;
        if (lane == 0) step.first_block = block;
        step.lanes[lane] = static_cast<uint32_t>(block - step.first_block);
      }
    }
  }

  struct Step {
    U32 lanes;
    uint64_t first_block;
  };

  class InRegion {
   public:
    InRegion(const ScalePerLane& layout, const Region& region)
        : steps_(&layout.steps_[region.left / (kRun * kLanes)]),
          first_block_(region.first_block()) {}

    F32 At(const float* numbers, uint64_t step, int) const {
      return Pick(numbers + (steps_[step].first_block - first_block_), steps_[step].lanes);
    }

   private:
    const Step* steps_;
    uint64_t first_block_;
  };

  static uint64_t RowLength(const Region& region) { return region.blocks_across(); }
  static void Arrange(const Region&, float*) {}

 private:
  Scratch<Step> steps_;
};

// For any other blocks: the scales are spread to one for each column, in the decoder's order.
template <size_t kRun>
class ScalePerColumn {
 public:
  explicit ScalePerColumn(const ProductShape&) {}

  struct InRegion {
    InRegion(const ScalePerColumn&, const Region&) {}

    F32 At(const float* numbers, uint64_t step, int j) const {
      return Load<F32>(numbers + (step * kRun + j) * kLanes);
    }
  };

  static uint64_t RowLength(const Region& region) {
    return DivideUp(region.right - region.left, kRun * kLanes) * kRun * kLanes;
  }

  // On entry, the row starts with a number for each block.
  static void Arrange(const Region& region, float* row) {
    const uint64_t block_width = region.product.shape.block_width, length = RowLength(region);
    const uint64_t columns = region.right - region.left, skipped = region.left % block_width;
    for (uint64_t i = columns; block_width > 1 && i-- > 0;)
      row[i] = row[(skipped + i) / block_width];
    std::fill(row + columns, row + length, 0.0f);
    for (uint64_t i = 0; i < length; i += kRun * kLanes) {
      float step[kRun * kLanes];
      memcpy(step, row + i, sizeof(step));
      Interleave<kRun>(step, 1, row + i);
    }
  }
};

}  // namespace jaxcast::cpu::JAXCAST_SET
