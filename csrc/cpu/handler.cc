// The CPU handlers. Each checks its call, and splits the work among XLA's own threads.
#include <algorithm>

#include "core/binding.h"
#include "cpu/sets.h"
#include "cpu/shared_tasks.h"

namespace jaxcast::cpu {
namespace {

const InstructionSet kSet = BestInstructionSet();

class XlaThreads : public Threads {
 public:
  XlaThreads(ffi::ThreadPool pool, bool helpers_stay) : pool_(pool), helpers_stay_(helpers_stay) {}

  uint64_t count() const override { return Max<int64_t>(pool_.num_threads(), 1); }

  void Run(uint64_t tasks, uint64_t threads,
           const std::function<void(uint64_t)>& task) const override {
    const auto schedule = [this](auto work) { pool_.Schedule(std::move(work)); };
    ShareTasks(tasks, threads, helpers_stay_, schedule, task);
  }

 private:
  mutable ffi::ThreadPool pool_;
  bool helpers_stay_;
};

ffi::Error CastOnCpu(ffi::AnyBuffer in, ffi::RemainingArgs rest, ffi::Result<ffi::AnyBuffer> out,
                     Format source, Format target, Modes modes, uint64_t row_size,
                     ffi::ThreadPool pool) {
  // Fewer elements than this take less time than waking a thread.
  constexpr uint64_t kChunk = 128 * kTile;
  const auto work = MakeBufferCast(in, rest, *out, {source, target, modes}, row_size);
  if (work.has_error()) return work.error();
  const XlaThreads threads(pool, /*helpers_stay=*/false);
  const uint64_t count = work->count;
  threads.Run(DivideUp(count, kChunk), Min(count / kChunk, threads.count()), [&](uint64_t i) {
    kSet.cast_range(*work, i * kChunk, Min(count, (i + 1) * kChunk));
  });
  return ffi::Error::Success();
}

// It comes as one array, since to look up each member by name would take longer than some products.
struct Description {
  Format element, scale;
  ProductShape shape;
};

bool IsSound(const Format& element, const Format& scale, const ProductShape& s) {
  const bool is_known = IsKnown(element) && element.bits >= 4 && element.bits <= 8 &&
                        IsKnown(scale) && scale.is_float() && scale.bits >= 8 && scale.bits <= 32;
  const uint64_t least =
      std::min({s.batch, s.height, s.width, s.block_matrices, s.block_height, s.block_width});
  return is_known && least > 0 && (s.row_block || !s.rounds_rows) &&
         (s.rows || (s.sums_width && !s.row_block && !s.is_ragged)) &&
         s.rounding <= kToFloat32ThenFloat16 &&
         (s.picked_matrices ? s.picked_matrices : s.batch) <= s.matrices;
}

// The operands after the first three are the zero points, the tensor scales, the rows' scales, the
// indices of matrices and the sizes of groups: each only if the shape calls for it.
ffi::Error MultiplyOnCpu(ffi::AnyBuffer rows, ffi::AnyBuffer elements, ffi::AnyBuffer scales,
                         ffi::RemainingArgs rest, ffi::ResultBuffer<ffi::F32> out,
                         ffi::Span<const uint64_t> members, ffi::ThreadPool pool) {
  const auto invalid = [] {
    return ffi::Error::InvalidArgument(
        "jaxcast: this library does not know the product's formats or shapes; rebuild it");
  };
  Description description;
  if (members.size() * sizeof(uint64_t) != sizeof(description)) return invalid();
  memcpy(&description, members.begin(), sizeof(description));
  const Format &element = description.element, &scale = description.scale;
  const ProductShape& s = description.shape;
  if (!IsSound(element, scale, s)) return invalid();

  const bool has_int8_rows = s.row_block && !s.rounds_rows;
  bool fits = rows.element_type() == (has_int8_rows ? ffi::S8 : ffi::F32) &&
              out->element_count() == s.results();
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
  Product product{element, scale, s};
  product.rows = data(rows, s.rows * s.inputs());
  product.elements = data(elements, s.matrices * s.height * s.width);
  product.scales = data(scales, blocks);
  product.zero_points = next(s.has_zero_points ? blocks : 0);
  product.tensor_scales = next(shared(s.matrices, s.tensor_scale_matrices));
  product.row_scales = next(has_int8_rows ? s.rows * s.row_scales() : 0);
  const auto* indices = reinterpret_cast<const int32_t*>(next(shared(s.batch, s.picked_matrices)));
  const auto* sizes = reinterpret_cast<const int32_t*>(next(s.is_ragged ? s.batch : 0));
  if (!fits) return invalid();
  product.groups = GroupsOf(s, indices, sizes);
  product.out = out->typed_data();
  kSet.products.Multiply(std::move(product), XlaThreads(pool, /*helpers_stay=*/true));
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
                                  .Attr<xla::ffi::Span<const uint64_t>>("description")
                                  .Ctx<xla::ffi::ThreadPool>());
