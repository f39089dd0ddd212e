// The CPU handler: splits a cast among XLA's own threads.
#include "binding.h"
#include "cpu_loops.h"

namespace jaxcast {
namespace {

// Fewer elements than this take less time than waking a thread.
constexpr uint64_t kMinPerThread = 1 << 16;

ffi::Future CastOnCpu(ffi::AnyBuffer in, ffi::RemainingArgs rest, ffi::Result<ffi::AnyBuffer> out,
                      Format source, Format target, Modes modes, uint64_t row_size,
                      ffi::ThreadPool pool) {
  const auto made = MakeJob(in, rest, *out, {source, target, modes}, row_size);
  const uint64_t count = made.has_value() ? made->count : 0;
  const uint64_t tasks = Max<int64_t>(Min<int64_t>(count / kMinPerThread, pool.num_threads()), 1);
  ffi::CountDownPromise done(tasks);
  ffi::Future future(done);
  if (made.has_error()) {
    done.CountDown(made.error());
    return future;
  }

  const uint64_t share = (count / tasks / cpu::kTile + 1) * cpu::kTile;
  for (uint64_t task = tasks; task-- > 0;) {
    auto run = [job = *made, task, share, done]() mutable {
      cpu::CastRangeOnThisCpu(job, task * share, Min(job.count, (task + 1) * share));
      done.CountDown();
    };
    task == 0 ? run() : pool.Schedule(std::move(run));
  }
  return future;
}

}  // namespace
}  // namespace jaxcast

JAXCAST_EXPORT XLA_FFI_Error* jaxcast_astype(XLA_FFI_CallFrame*);
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxcast_astype, jaxcast::CastOnCpu,
                              jaxcast::BindCast().Ctx<xla::ffi::ThreadPool>());
