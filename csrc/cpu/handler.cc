// The CPU handlers. Each checks its call, and splits the work among XLA's own threads.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <memory>
#include <thread>

#include "core/binding.h"
#include "cpu/sets.h"

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(
    jaxcast::cpu::ProductShape, StructMember<uint64_t>("matrices"),
    StructMember<uint64_t>("height"), StructMember<uint64_t>("width"),
    StructMember<uint64_t>("block_matrices"), StructMember<uint64_t>("block_height"),
    StructMember<uint64_t>("block_width"), StructMember<uint64_t>("batch"),
    StructMember<uint64_t>("rows"), StructMember<uint64_t>("sums_width"),
    StructMember<uint64_t>("has_zero_points"), StructMember<uint64_t>("tensor_scale_matrices"));

namespace jaxcast::cpu {
namespace {

const InstructionSet kSet = BestInstructionSet();

// The calling thread works too, and never waits for a helper that has not started. So a helper that
// wakes late holds nobody up, and the program goes on in the thread whose cache is warm.
class XlaThreads : public Threads {
 public:
  explicit XlaThreads(ffi::ThreadPool pool) : pool_(pool) {}

  uint64_t count() const override { return Max<int64_t>(pool_.num_threads(), 1); }

  void Run(uint64_t tasks, uint64_t threads,
           const std::function<void(uint64_t)>& task) const override {
    struct Progress {
      std::atomic<uint64_t> taken{0}, finished{0};
    };
    // A late helper outlives this call. It finds no task left, and so never touches `task`.
    const auto progress = std::make_shared<Progress>();
    auto work = [progress, tasks, &task] {
      uint64_t finished = 0;
      for (uint64_t i; (i = progress->taken++) < tasks; ++finished) task(i);
      progress->finished += finished;
    };
    for (uint64_t i = 1; i < Min(threads, tasks); ++i) pool_.Schedule(decltype(work)(work));
    work();
    // A helper is at most one task behind. Giving up the core can cost milliseconds, so spin first.
    const auto patience = std::chrono::steady_clock::now() + std::chrono::microseconds(100);
    while (progress->finished < tasks) {
      if (std::chrono::steady_clock::now() > patience) std::this_thread::yield();
    }
  }

 private:
  mutable ffi::ThreadPool pool_;
};

ffi::Error CastOnCpu(ffi::AnyBuffer in, ffi::RemainingArgs rest, ffi::Result<ffi::AnyBuffer> out,
                     Format source, Format target, Modes modes, uint64_t row_size,
                     ffi::ThreadPool pool) {
  // Fewer elements than this take less time than waking a thread.
  constexpr uint64_t kChunk = 128 * kTile;
  const auto work = MakeBufferCast(in, rest, *out, {source, target, modes}, row_size);
  if (work.has_error()) return work.error();
  const XlaThreads threads(pool);
  const uint64_t count = work->count;
  threads.Run(DivideUp(count, kChunk), Min(count / kChunk, threads.count()), [&](uint64_t i) {
    kSet.cast_range(*work, i * kChunk, Min(count, (i + 1) * kChunk));
  });
  return ffi::Error::Success();
}

// The operands after the first three are the zero points, the tensor scales, and the index of a
// batch among the weight's matrices: each only if the shape calls for it.
ffi::Error MultiplyOnCpu(ffi::Buffer<ffi::F32> rows, ffi::AnyBuffer elements, ffi::AnyBuffer scales,
                         ffi::RemainingArgs rest, ffi::ResultBuffer<ffi::F32> out, Format element,
                         Format scale, ProductShape shape, ffi::ThreadPool pool) {
  const ProductShape& s = shape;
  const auto invalid = [] {
    return ffi::Error::InvalidArgument(
        "jaxcast: this library does not know the product's formats or shapes; rebuild it");
  };
  const uint64_t least = std::min(
      {s.batch, s.rows, s.height, s.width, s.block_matrices, s.block_height, s.block_width});
  const bool is_known = IsKnown(element) && element.bits >= 4 && element.bits <= 8 &&
                        IsKnown(scale) && scale.is_float() && scale.bits >= 8 && scale.bits <= 32;
  if (!is_known || least == 0 || s.rows > kMostRows || s.batch > s.matrices) return invalid();

  bool fits = true;
  const auto data = [&](const ffi::AnyBuffer& buffer, uint64_t count) {
    fits = fits && buffer.element_count() == count;
    return static_cast<const uint8_t*>(buffer.untyped_data());
  };
  size_t taken = 0;
  const auto next = [&](bool is_present, uint64_t count) -> const uint8_t* {
    if (!is_present) return nullptr;
    const auto buffer = rest.get<ffi::AnyBuffer>(taken++);
    fits = fits && buffer.has_value();
    return fits ? data(*buffer, count) : nullptr;
  };
  const uint64_t blocks = DivideUp(s.matrices, s.block_matrices) *
                          DivideUp(s.height, s.block_height) * DivideUp(s.width, s.block_width);
  Product product{element, scale, shape};
  product.elements = data(elements, s.matrices * s.height * s.width);
  product.scales = data(scales, blocks);
  product.zero_points = next(s.has_zero_points, blocks);
  product.tensor_scales = next(s.tensor_scale_matrices,
                               DivideUp(s.matrices, Max<uint64_t>(s.tensor_scale_matrices, 1)));
  if (const uint8_t* index = next(s.batch < s.matrices, 1)) {
    // An index out of range is clamped, as it is in a dynamic slice.
    const int64_t last = s.matrices / s.batch - 1;
    product.first_matrix =
        std::clamp<int64_t>(*reinterpret_cast<const int32_t*>(index), 0, last) * s.batch;
  }
  product.rows = rows.typed_data();
  product.out = out->typed_data();
  if (!fits || rows.element_count() != s.batch * s.rows * s.inputs() ||
      out->element_count() != s.batch * s.rows * s.outputs()) {
    return invalid();
  }
  kSet.multiply(product, XlaThreads(pool));
  return ffi::Error::Success();
}

}  // namespace
}  // namespace jaxcast::cpu

JAXCAST_EXPORT const char* jaxcast_instruction_set() { return jaxcast::cpu::kSet.name; }

JAXCAST_EXPORT bool jaxcast_is_fast(const jaxcast::Cast* cast) {
  return jaxcast::cpu::portable::IsFast(*cast);
}

JAXCAST_EXPORT XLA_FFI_Error* jaxcast_astype(XLA_FFI_CallFrame*);
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxcast_astype, jaxcast::cpu::CastOnCpu,
                              jaxcast::BindCast().Ctx<xla::ffi::ThreadPool>());

JAXCAST_EXPORT XLA_FFI_Error* jaxcast_narrow_dot(XLA_FFI_CallFrame*);
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxcast_narrow_dot, jaxcast::cpu::MultiplyOnCpu,
                              xla::ffi::Ffi::Bind()
                                  .Arg<xla::ffi::Buffer<xla::ffi::F32>>()
                                  .Arg<xla::ffi::AnyBuffer>()
                                  .Arg<xla::ffi::AnyBuffer>()
                                  .RemainingArgs()
                                  .Ret<xla::ffi::Buffer<xla::ffi::F32>>()
                                  .Attr<jaxcast::Format>("element")
                                  .Attr<jaxcast::Format>("scale")
                                  .Attr<jaxcast::cpu::ProductShape>("shape")
                                  .Ctx<xla::ffi::ThreadPool>());
