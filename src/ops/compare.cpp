// Whole tensors compared: equal, allclose and mse_loss.
#include <stdexcept>

#include "core/text.h"
#include "ops/compute.h"

namespace tensorsmith {

using namespace detail;

namespace {

bool holds_everywhere(const Tensor& condition) { return all(condition).item().to_double() != 0; }

void check_pair(std::string_view operation, const Argument& first, const Argument& second) {
  check_arguments(operation, {first, second});
  if (broadcast_shapes(first.tensor->shape(), second.tensor->shape())) return;
  throw std::invalid_argument(text(operation, ": ", second.name, " has shape ",
                                   second.tensor->shape(), ", which does not broadcast with ",
                                   first.tensor->shape()));
}

}  // namespace

bool equal(const Tensor& input, const Tensor& other) {
  check_arguments("equal", {{"input", &input}, {"other", &other}});
  return input.shape() == other.shape() && holds_everywhere(eq(input, other));
}

bool allclose(const Tensor& input, const Tensor& other, double rtol, double atol, bool equal_nan) {
  check_pair("allclose", {"input", &input}, {"other", &other});
  check_same_dtype("allclose", {{"input", &input}, {"other", &other}});
  if (!(rtol >= 0 && atol >= 0))
    throw std::invalid_argument("allclose: rtol and atol cannot be negative");
  const DType dtype = is_floating_point(input.dtype()) ? input.dtype() : DType::Float32;
  const Tensor error = abs(sub(input.to(dtype), other.to(dtype)));
  const Tensor allowed = add(abs(mul(other.to(dtype), rtol)), atol);
  Tensor close = bitwise_or(eq(input, other), bitwise_and(isfinite(error), le(error, allowed)));
  if (equal_nan) close = bitwise_or(close, bitwise_and(ne(input, input), ne(other, other)));
  return holds_everywhere(close);
}

Tensor mse_loss(const Tensor& input, const Tensor& target, Reduction reduction) {
  check_pair("mse_loss", {"input", &input}, {"target", &target});
  check_floating("mse_loss", {"input", &input});
  Tensor errors = sub(input, target);
  mul(errors, errors, errors);
  if (reduction == Reduction::None) return errors;
  return reduction == Reduction::Mean ? mean(errors) : sum(errors);
}

}  // namespace tensorsmith
