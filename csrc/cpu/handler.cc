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
    StructMember<uint64_t>("block_width"), StructMember<uint64_t>("sums_width"),
    StructMember<uint64_t>("has_zero_points"), StructMember<uint64_t>("tensor_scale_matrices"),
    StructMember<uint64_t>("batch"), StructMember<uint64_t>("picked_matrices"),
    StructMember<uint64_t>("rows"), StructMember<uint64_t>("is_ragged"),
    StructMember<uint64_t>("row_block"), StructMember<uint64_t>("rounding"));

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

bool IsSound(const Format& element, const Format& scale, const ProductShape& s) {
  const bool is_known = IsKnown(element) && element.bits >= 4 && element.bits <= 8 &&
                        IsKnown(scale) && scale.is_float() && scale.bits >= 8 && scale.bits <= 32;
  const uint64_t least = std::min(
      {s.batch, s.rows, s.height, s.width, s.block_matrices, s.block_height, s.block_width});
  return is_known && least > 0 && s.rounding <= kToFloat32ThenFloat16 &&
         (s.picked_matrices ? s.picked_matrices : s.batch) <= s.matrices;
}

// The operands after the first three are the zero points, the tensor scales, the rows' scales, the
// indices of matrices and the sizes of groups: each only if the shape calls for it.
ffi::Error MultiplyOnCpu(ffi::AnyBuffer rows, ffi::AnyBuffer elements, ffi::AnyBuffer scales,
                         ffi::RemainingArgs rest, ffi::ResultBuffer<ffi::F32> out, Format element,
                         Format scale, ProductShape shape, ffi::ThreadPool pool) {
  const ProductShape& s = shape;
  const auto invalid = [] {
    return ffi::Error::InvalidArgument(
        "jaxcast: this library does not know the product's formats or shapes; rebuild it");
  };
  if (!IsSound(element, scale, s)) return invalid();

  bool fits = rows.element_type() == (s.row_block ? ffi::S8 : ffi::F32) &&
              out->element_count() == s.rows * s.outputs();
  const auto data = [&](const ffi::AnyBuffer& buffer, uint64_t count) {
    fits = fits && buffer.element_count() == count;
    return static_cast<const uint8_t*>(buffer.untyped_data());
  };
  size_t taken = 0;
  const auto next = [&](uint64_t count) -> const uint8_t* {
    if (count == 0) return nullptr;
    const auto buffer = rest.get<ffi::AnyBuffer>(taken++);
    fits = fits && buffer.has_value();
    return fits ? data(*buffer, count) : nullptr;
  };
  const auto shared = [](uint64_t count, uint64_t by) { return by ? DivideUp(count, by) : 0; };
  const uint64_t blocks = DivideUp(s.matrices, s.block_matrices) *
                          DivideUp(s.height, s.block_height) * DivideUp(s.width, s.block_width);
  Product product{element, scale, shape};
  product.rows = data(rows, s.rows * s.inputs());
  product.elements = data(elements, s.matrices * s.height * s.width);
  product.scales = data(scales, blocks);
  product.zero_points = next(s.has_zero_points ? blocks : 0);
  product.tensor_scales = next(shared(s.matrices, s.tensor_scale_matrices));
  product.row_scales = next(s.rows * s.row_scales());
  const auto* indices = reinterpret_cast<const int32_t*>(next(shared(s.batch, s.picked_matrices)));
  const auto* sizes = reinterpret_cast<const int32_t*>(next(s.is_ragged ? s.batch : 0));
  if (!fits) return invalid();
  product.groups = GroupsOf(s, indices, sizes);
  product.out = out->typed_data();
  kSet.products.Multiply(product, XlaThreads(pool));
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
                                  .Arg<xla::ffi::AnyBuffer>()
                                  .Arg<xla::ffi::AnyBuffer>()
                                  .Arg<xla::ffi::AnyBuffer>()
                                  .RemainingArgs()
                                  .Ret<xla::ffi::Buffer<xla::ffi::F32>>()
                                  .Attr<jaxcast::Format>("element")
                                  .Attr<jaxcast::Format>("scale")
                                  .Attr<jaxcast::cpu::ProductShape>("shape")
                                  .Ctx<xla::ffi::ThreadPool>());
