#include "ops/compute.h"

#include <stdexcept>

#include "core/dtypes.h"
#include "core/text.h"
#include "tensorsmith/error.h"

namespace tensorsmith::detail {

void check_computable(std::string_view operation, std::string_view what, DType dtype,
                      Device device) {
  if (dtype > DType::BFloat16 || dtype == DType::UInt64) {
    throw DTypeError(
        text(operation, ": ", what, " has dtype ", dtype, ", which has no arithmetic here; ",
             is_complex(dtype) ? "view its parts as real numbers" : "cast it with .to()"));
  }
  if (dtype == DType::Float64 && !Runtime::of(device).traits.has_float64) {
    throw DTypeError(text(operation, ": ", what, " has dtype float64, and ", device,
                          " has no float64 arithmetic; cast it with .float(), or use the cpu"));
  }
}

void check_have_data(std::string_view operation, const std::vector<Argument>& arguments) {
  for (const auto& [name, tensor] : arguments) {
    if (!is_meta(*tensor)) continue;
    throw std::invalid_argument(text(operation, ": ", name,
                                     " is a meta tensor, which has no data; ",
                                     "load or create it on a real device"));
  }
  check_same_device(operation, arguments);
}

void check_arguments(std::string_view operation, std::vector<Argument> arguments, Out out) {
  if (out) arguments.push_back({"out", &*out});
  check_have_data(operation, arguments);
  if (out) arguments.pop_back();
  for (const auto& [name, tensor] : arguments) {
    check_computable(operation, name, tensor->dtype(), tensor->device());
  }
}

void check_same_dtype(std::string_view operation, const std::vector<Argument>& arguments) {
  const Argument& first = arguments.front();
  for (const auto& [name, tensor] : arguments) {
    if (tensor->dtype() == first.tensor->dtype()) continue;
    throw DTypeError(text(operation, ": ", name, " has dtype ", tensor->dtype(), " but ",
                          first.name, " has ", first.tensor->dtype(), "; cast one with .to()"));
  }
}

void check_floating(std::string_view operation, const Argument& argument) {
  if (is_floating_point(argument.tensor->dtype())) return;
  throw DTypeError(text(operation, ": ", argument.name, " has dtype ", argument.tensor->dtype(),
                        ", and must be floating; cast it with .float()"));
}

void check_out(std::string_view operation, Out out, const Dims& shape, DType dtype) {
  if (!out) return;
  if (out->shape() != shape) {
    throw std::invalid_argument(text(operation, ": the result has shape ", shape,
                                     ", and the tensor to be written has ", out->shape()));
  }
  const DType target = out->dtype();
  if (!is_numeric(target) || (is_floating_point(dtype) && target < DType::Float32) ||
      (dtype != DType::Bool && target == DType::Bool)) {
    throw DTypeError(text(operation, ": the result has dtype ", dtype,
                          ", which cannot be written into a tensor of ", target));
  }
  check_writable(operation, *out);
}

Tensor deliver(const Tensor& result, Out out) { return out ? out->copy_(result) : result; }

std::optional<Dims> broadcast_shapes(const Dims& a, const Dims& b) {
  Dims shape = a.size() > b.size() ? a : b;
  const Dims& shorter = a.size() > b.size() ? b : a;
  auto size = shape.end() - static_cast<std::ptrdiff_t>(shorter.size());
  for (const std::int64_t other : shorter) {
    if (*size == 1) *size = other;
    if (*size++ != other && other != 1) return std::nullopt;
  }
  return shape;
}

DType domain_of(DType dtype) {
  if (!is_floating_point(dtype)) return DType::Int64;
  return dtype == DType::Float64 ? DType::Float64 : DType::Float32;
}

void run_kernel(const Traversal& traversal, std::span<const Tensor* const> tensors,
                ComputeArgs args, std::size_t written) {
  Buffers buffers;
  buffers.fill(address_of(*tensors[0]).buffer);
  std::array<Access, kernels::kMaxOperands> accesses{};
  std::size_t count = 0;
  for (std::size_t k = tensors.size(); k-- > 0;) {
    if (tensors[k] == nullptr) continue;
    buffers[k] = address_of(*tensors[k]).buffer;
    accesses[count++] = k < written ? writes(*tensors[k]) : reads(*tensors[k]);
  }
  runtime_of(*tensors[0]).enqueue(std::span(accesses).first(count), [&](Queue& queue) {
    traversal.for_each_walk([&](const kernels::Walk& walk) {
      std::visit([&](auto& chosen) { chosen.walk = walk; }, args);
      queue.compute(buffers, args);
    });
  });
}

}  // namespace tensorsmith::detail
