#include "tensorsmith/factories.h"

#include <cmath>
#include <stdexcept>

#include "core/dtypes.h"
#include "core/element.h"
#include "core/memory.h"
#include "core/text.h"
#include "core/transfer.h"
#include "ops/local_copy.h"
#include "tensorsmith/error.h"

namespace tensorsmith {

using namespace detail;

namespace {

template <typename T>
Tensor sequence(T start, T step, std::int64_t count, DType natural, DType dtype, Device device) {
  if (device.type() == DeviceType::Meta) return empty({count}, dtype, device);
  const Tensor values = empty({count}, natural);
  auto* out = reinterpret_cast<T*>(values.storage().memory().host());
  for (std::int64_t i = 0; i < count; ++i) out[i] = start + static_cast<T>(i) * step;
  if (count > 0) {
    encode("arange", values[0].item(), dtype);
    encode("arange", values[-1].item(), dtype);
  }
  return values.to(dtype).to(device);
}

}  // namespace

Tensor empty(const Dims& sizes, DType dtype, Device device) {
  return allocate_tensor(Layout(sizes), dtype, device);
}

Tensor zeros(const Dims& sizes, DType dtype, Device device) {
  return empty(sizes, dtype, device).zero_();
}

Tensor ones(const Dims& sizes, DType dtype, Device device) { return full(sizes, 1, dtype, device); }

Tensor full(const Dims& sizes, const Scalar& value, DType dtype, Device device) {
  encode("full", value, dtype);
  return empty(sizes, dtype, device).fill_(value);
}

Tensor arange(const Scalar& start, const Scalar& end, const Scalar& step, DType dtype,
              Device device) {
  if (!is_integer(dtype) && !is_floating_point(dtype)) {
    throw DTypeError(text("arange: the dtype must be an integer or a float, not ", dtype));
  }
  const double steps = (end.to_double() - start.to_double()) / step.to_double();
  if (!(steps >= 0 && steps < 0x1p62) || !std::isfinite(step.to_double())) {
    throw std::invalid_argument(
        text("arange: steps of ", step, " do not lead from ", start, " to ", end));
  }
  const auto* first = std::get_if<std::int64_t>(&start.value());
  const auto* last = std::get_if<std::int64_t>(&end.value());
  const auto* stride = std::get_if<std::int64_t>(&step.value());
  if (first == nullptr || last == nullptr || stride == nullptr) {
    return sequence(start.to_double(), step.to_double(), std::llround(std::ceil(steps)),
                    DType::Float64, dtype, device);
  }
  // Exact beyond 2^53, and unsigned so that a step across the whole range cannot overflow.
  const __int128_t span = static_cast<__int128_t>(*last) - *first;
  const __int128_t count = (span + *stride + (*stride > 0 ? -1 : 1)) / *stride;
  return sequence<std::uint64_t>(*first, *stride, static_cast<std::int64_t>(count), DType::Int64,
                                 dtype, device);
}

Tensor from_host(const void* data, const Dims& sizes, DType dtype, Device device) {
  Tensor tensor = empty(sizes, dtype, device);
  if (tensor.numel() > 0 && !is_meta(tensor)) {
    write_from_host(tensor.storage().memory(), 0, static_cast<const std::byte*>(data),
                    tensor.nbytes());
  }
  return tensor;
}

}  // namespace tensorsmith
