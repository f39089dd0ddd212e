// A product of rows with narrow matrices, as the CPU's kernels are given it.
#pragma once

#include <algorithm>
#include <functional>

#include <vector>

#include "core/format.h"
#include "cpu/scratch.h"

namespace jaxcast::cpu {

inline uint64_t DivideUp(uint64_t a, uint64_t b) { return (a + b - 1) / b; }

// jaxcast/_matmul/routes/frozen/kernel_plan.py fills this in.
struct ProductShape {
  uint64_t matrices;                                   // that the weight holds
  uint64_t height, width;                              // of each, in row-major order
  uint64_t block_matrices, block_height, block_width;  // how many share a scale
  uint64_t sums_width;  // 1 for weights stored as [out, in], and 0 for [in, out]
  uint64_t has_zero_points;
  uint64_t tensor_scale_matrices;  // how many share a tensor scale, or 0 if there is none
  uint64_t batch;                  // how many matrices the product takes
  uint64_t picked_matrices;        // how many each index picks, or 0 if there are no indices
  uint64_t rows;                   // in all. With none, the result is the weights' own values
  uint64_t is_ragged;              // 1 if group sizes share out the rows, and 0 if equally
  uint64_t row_block;    // for int8 rows, how many elements share a scale. 0 for float32 rows
  uint64_t rounds_rows;  // 1 if the rows are float32, and yet to be rounded to such int8 ones
  uint64_t rounding;     // a `WeightRounding`

  uint64_t inputs() const { return sums_width ? width : height; }
  uint64_t outputs() const { return sums_width ? height : width; }
  uint64_t results() const { return rows ? rows * outputs() : batch * height * width; }
  uint64_t row_scales() const { return row_block ? DivideUp(inputs(), row_block) : 0; }
};

// What each weight's exact value is rounded to before it is used, to nearest even. The first
// rounding saturates, as `dequantize` does, and a second is a plain cast.
enum WeightRounding : uint64_t {
  kMayStayExact,
  kToBfloat16,
  kToFloat16,
  kToFloat32ThenBfloat16,
  kToFloat32ThenFloat16,
};

// Neighbouring rows that meet one matrix.
struct Group {
  uint64_t matrix, first_row, rows;
};

// No index or size can lead outside the arrays: each is clamped, as in a dynamic slice.
inline std::vector<Group> GroupsOf(const ProductShape& s, const int32_t* indices,
                                   const int32_t* sizes) {
  std::vector<Group> groups;
  groups.reserve(s.batch);
  for (uint64_t i = 0, row = 0; i < s.batch; ++i) {
    uint64_t matrix = i, rows = s.rows ? s.rows / s.batch : 1;
    if (const uint64_t span = s.picked_matrices) {
      matrix = std::clamp<int64_t>(indices[i / span], 0, s.matrices / span - 1) * span + i % span;
    }
    if (s.is_ragged) rows = std::clamp<int64_t>(sizes[i], 0, s.rows - row);
    if (rows > 0) groups.push_back({matrix, row, rows});
    row += rows;
  }
  return groups;
}

struct Product {
  Format element, scale;
  ProductShape shape;
  std::vector<Group> groups;
  const uint8_t *elements, *scales, *zero_points;  // 4-bit ones are packed, low bits first
  const uint8_t* tensor_scales;                    // float32
  const uint8_t* rows;                             // [rows, inputs], of float32 or int8
  const uint8_t* row_scales;                       // [rows, blocks], of float32
  float* out;                                      // [rows, outputs]
};

class Threads {
 public:
  virtual ~Threads() = default;
  virtual uint64_t count() const = 0;
  // Calls `task` with each number below `tasks`, on up to `threads` threads, and waits for all.
  virtual void Run(uint64_t tasks, uint64_t threads,
                   const std::function<void(uint64_t)>& task) const = 0;
};

struct ProductKernels {
  // This takes any product.
  void (*in_floats)(const Product&, const Threads&);
  // This takes int8 rows. It returns false if the formats, the blocks or the scales do not suit it.
  bool (*in_integers)(const Product&, const Threads&);
  // This gives the elements and the scales of float32 rows, as int8 ones.
  void (*round_rows)(const Product&, const Threads&, int8_t*, uint32_t*);

  void Multiply(Product p, const Threads& threads) const {
    const ProductShape& s = p.shape;
    if (s.rows == 0) return in_floats(p, threads);
    const Scratch<int8_t> elements(s.rounds_rows ? s.rows * s.inputs() : 0);
    const Scratch<uint32_t> scales(s.rounds_rows ? s.rows * s.row_scales() : 0);
    if (s.rounds_rows) {
      round_rows(p, threads, elements.get(), scales.get());
      p.rows = reinterpret_cast<const uint8_t*>(elements.get());
      p.row_scales = reinterpret_cast<const uint8_t*>(scales.get());
    }
    const uint64_t grouped =
        p.groups.empty() ? 0 : p.groups.back().first_row + p.groups.back().rows;
    std::fill(p.out + grouped * s.outputs(), p.out + s.rows * s.outputs(), 0.0f);
    if (grouped > 0 && !(s.row_block && in_integers(p, threads))) in_floats(p, threads);
  }
};

}  // namespace jaxcast::cpu
