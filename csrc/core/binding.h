// The custom call's operands and attributes, which the CPU and CUDA handlers share.
#pragma once

#include "core/buffer_cast.h"
#include "xla/ffi/api/ffi.h"

XLA_FFI_REGISTER_ENUM_ATTR_DECODING(jaxcast::Kind);
XLA_FFI_REGISTER_ENUM_ATTR_DECODING(jaxcast::Rounding);
XLA_FFI_REGISTER_ENUM_ATTR_DECODING(jaxcast::Overflow);

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jaxcast::Format, StructMember<jaxcast::Kind>("kind"),
                                      StructMember<uint64_t>("bits"),
                                      StructMember<uint64_t>("mantissa_bits"),
                                      StructMember<uint64_t>("bias"),
                                      StructMember<uint64_t>("max_code"));

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jaxcast::Modes, StructMember<jaxcast::Rounding>("rounding"),
                                      StructMember<jaxcast::Overflow>("overflow"),
                                      StructMember<uint64_t>("nan_code"),
                                      StructMember<uint64_t>("positive_limit"),
                                      StructMember<uint64_t>("negative_limit"),
                                      StructMember<uint64_t>("infinite_limit"));

#define JAXCAST_EXPORT extern "C" __attribute__((visibility("default")))

// Python checks these two before it registers the handler. Raise the first, here and in
// jaxcast/_backends/libraries.py, with any change to the operands, the attributes or their enums,
// but for a new last member, which an older library refuses.
JAXCAST_EXPORT const int32_t jaxcast_interface = 3;
JAXCAST_EXPORT const char* const jaxcast_jaxlib = JAXCAST_JAXLIB;

namespace jaxcast {

namespace ffi = xla::ffi;

// Stochastic casts have one more operand: each element's bits, or, if `row_size` is not 0, the
// seeds of each row of that many elements.
inline auto BindCast() {
  return ffi::Ffi::Bind()
      .Arg<ffi::AnyBuffer>()
      .RemainingArgs()
      .Ret<ffi::AnyBuffer>()
      .Attr<Format>("source")
      .Attr<Format>("target")
      .Attr<Modes>("modes")
      .Attr<uint64_t>("row_size");
}

inline bool IsKnown(const Format& format) {
  bool has_width = false;
  WithWidth(format.stored_bits(), [&](auto) { has_width = true; });
  return has_width && format.kind <= Kind::kPositive;
}

inline ffi::ErrorOr<BufferCast> MakeBufferCast(ffi::AnyBuffer in, ffi::RemainingArgs rest,
                                               ffi::AnyBuffer out, const Cast& cast,
                                               uint64_t row_size) {
  const auto invalid = [](const char* why) {
    return ffi::Unexpected(ffi::Error::InvalidArgument(why));
  };
  BufferCast work{cast,
                  static_cast<const uint8_t*>(in.untyped_data()),
                  static_cast<uint8_t*>(out.untyped_data()),
                  in.element_count(),
                  {}};
  // The kernels would write nothing for a value that they have no case for.
  if (!IsKnown(cast.source) || !IsKnown(cast.target) ||
      cast.modes.rounding > Rounding::kStochastic || cast.modes.overflow > Overflow::kNonfinite)
    return invalid("jaxcast: this library does not know the cast's formats or modes; rebuild it");
  if (out.element_count() != work.count)
    return invalid("jaxcast: operand and result differ in size");
  if (cast.modes.rounding != Rounding::kStochastic || work.count == 0) return work;

  auto noise = rest.get<ffi::Buffer<ffi::U32>>(0);
  if (noise.has_error()) return ffi::Unexpected(noise.error());
  const uint64_t covered =
      row_size ? noise->element_count() / 2 * row_size : noise->element_count();
  if (covered != work.count) return invalid("jaxcast: the random bits do not match the operand");
  work.noise = {noise->typed_data(), row_size};
  return work;
}

}  // namespace jaxcast
