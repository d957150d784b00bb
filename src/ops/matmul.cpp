#include "ops/matmul.h"

#include <stdexcept>

#include "core/text.h"
#include "ops/compute.h"
#include "tensorsmith/error.h"
#include "tensorsmith/factories.h"

namespace tensorsmith {

using namespace detail;

namespace {

std::int64_t count_before(const Tensor& tensor, std::int64_t trailing) {
  return Layout(Dims(tensor.shape().begin(), tensor.shape().end() - trailing)).numel();
}

Dims joined(Dims front, const Dims& back) {
  front.insert(front.end(), back.begin(), back.end());
  return front;
}

void check_factors(std::string_view operation, const std::vector<Argument>& arguments, Out out) {
  check_arguments(operation, arguments, out);
  check_same_dtype(operation, arguments);
  if (arguments[0].tensor->dtype() == DType::Bool) {
    throw DTypeError(text(operation, " is not defined for bool; cast with .float()"));
  }
}

// `out` itself if the product can be written straight into it.
Tensor result_for(Out out, const Dims& shape, const std::vector<Argument>& arguments) {
  const Tensor& first = *arguments[0].tensor;
  const auto overlaps = [&](const Argument& argument) {
    return may_share_bytes(*out, *argument.tensor);
  };
  if (out && out->is_contiguous() && out->dtype() == first.dtype() &&
      std::ranges::none_of(arguments, overlaps)) {
    return *out;
  }
  return empty(shape, first.dtype(), first.device());
}

// Every row of `a` times one matrix, as a single product.
void multiply_rows(const Tensor& result, const Tensor& a, const Tensor& matrix, bool accumulate) {
  const std::int64_t rows = count_before(a, 1);
  multiply_into(result.view({rows, matrix.size(1)}), a.reshape({rows, a.size(-1)}), matrix,
                accumulate);
}

}  // namespace

Tensor matmul(const Tensor& input, const Tensor& other, Out out) {
  const std::vector<Argument> arguments{{"input", &input}, {"other", &other}};
  check_factors("matmul", arguments, out);
  const auto refuse = [&](const char* why) {
    throw std::invalid_argument(text("matmul: input has shape ", input.shape(), " and other has ",
                                     other.shape(), "; ", why));
  };
  if (input.dim() == 0 || other.dim() == 0) refuse("neither may be a scalar");
  const Tensor a = input.dim() == 1 ? input.unsqueeze(0) : input;
  const Tensor b = other.dim() == 1 ? other.unsqueeze(1) : other;
  if (a.size(-1) != b.size(-2)) refuse("input's columns must be as many as other's rows");
  const std::optional<Dims> leading = broadcast_shapes({a.shape().begin(), a.shape().end() - 2},
                                                       {b.shape().begin(), b.shape().end() - 2});
  if (!leading) refuse("their batch dimensions do not broadcast");
  const Dims batch = leading.value_or(Dims());
  Dims shape = batch;
  if (input.dim() > 1) shape.push_back(a.size(-2));
  if (other.dim() > 1) shape.push_back(b.size(-1));
  check_out("matmul", out, shape, input.dtype());

  const Tensor result = result_for(out, shape, arguments);
  if (b.dim() == 2) {
    multiply_rows(result, a, b, false);
  } else {
    const std::int64_t count = Layout(batch).numel();
    const auto stacked = [&](const Tensor& factor) {
      const Dims matrix{factor.size(-2), factor.size(-1)};
      return factor.expand(joined(batch, matrix)).reshape(joined({count}, matrix));
    };
    multiply_into(result.view({count, a.size(-2), b.size(-1)}), stacked(a), stacked(b), false);
  }
  return deliver(result, out);
}

Tensor linear(const Tensor& input, const Tensor& weight, const std::optional<Tensor>& bias,
              Out out) {
  std::vector<Argument> arguments{{"input", &input}, {"weight", &weight}};
  if (bias) arguments.push_back({"bias", &*bias});
  check_factors("linear", arguments, out);
  if (input.dim() == 0 || weight.dim() == 0 || weight.dim() > 2 ||
      input.size(-1) != weight.size(-1)) {
    throw std::invalid_argument(text("linear: input has shape ", input.shape(), " and weight has ",
                                     weight.shape(), "; they must be [..., in] and [out, in]"));
  }
  Dims shape(input.shape().begin(), input.shape().end() - 1);
  if (weight.dim() == 2) shape.push_back(weight.size(0));
  if (bias && !bias->layout().broadcast(shape)) {
    throw std::invalid_argument(text("linear: bias has shape ", bias->shape(),
                                     ", which does not broadcast to the result's ", shape));
  }
  check_out("linear", out, shape, input.dtype());
  const Tensor result = result_for(out, shape, arguments);
  if (bias) result.copy_(*bias);
  multiply_rows(result, input, weight.dim() == 2 ? weight.transpose(0, 1) : weight.unsqueeze(1),
                bias.has_value());
  return deliver(result, out);
}

}  // namespace tensorsmith
