// Gradients of reductions, softmax and the squared error.
#include "autograd/functions.h"
#include "ops/checks.h"
#include "ops/reduce.h"
#include "tensorsmith/factories.h"

namespace tensorsmith::detail::autograd {
namespace {

// The shape that the reduction has with keepdim.
Dims kept_shape(Dims shape, const Dims& dims) {
  if (dims.empty() || shape.empty()) return Dims(shape.size(), 1);
  for (const std::int64_t dim : wrap_dims("backward", dims, std::ssize(shape))) shape[dim] = 1;
  return shape;
}

Variable record_spread(std::string_view operation, const Tensor& result, const Variable& input,
                       const Dims& dims, bool divided) {
  return Variable::record(
      operation, result, {&input},
      [shape = input.value().shape(), dims, divided](const Tensor& g, const auto&) -> Gradients {
        const Tensor kept = g.reshape(kept_shape(shape, dims));
        const std::int64_t count = Layout(shape).numel() / std::max<std::int64_t>(g.numel(), 1);
        return {(divided ? div(kept, count) : kept).expand(shape)};
      });
}

}  // namespace

Variable sum(const Variable& input, const Dims& dims, bool keepdim, std::optional<DType> dtype) {
  return record_spread("sum", tensorsmith::sum(input.value(), dims, keepdim, dtype), input, dims,
                       false);
}

Variable mean(const Variable& input, const Dims& dims, bool keepdim, std::optional<DType> dtype) {
  return record_spread("mean", tensorsmith::mean(input.value(), dims, keepdim, dtype), input, dims,
                       true);
}

Variable extreme(bool largest, const Variable& input, const Dims& dims, bool keepdim) {
  const std::string_view name = largest ? "max" : "min";
  const Tensor result = (largest ? amax : amin)(input.value(), dims, keepdim, {});
  return Variable::record(
      name, result, {&input},
      [x = Saved(name, input.value()), best = Saved(name, result), dims](const Tensor& g,
                                                                         const auto&) -> Gradients {
        const Dims kept = kept_shape(x.get().shape(), dims);
        const Tensor ties = holds_extreme(x.get(), best.get().reshape(kept));
        return {where(ties, div(g.reshape(kept), tensorsmith::sum(ties, dims, true)), 0)};
      });
}

std::array<Variable, 2> extreme_along(bool largest, const Variable& input, std::int64_t dim,
                                      bool keepdim) {
  const std::string_view name = largest ? "max" : "min";
  const auto [values, indices] = extremes_along(largest, input.value(), dim, keepdim);
  const auto backward = [saved = Saved(name, indices), shape = input.value().shape(), dim](
                            const Tensor& g, const auto&) -> Gradients {
    if (shape.empty()) return {g};
    const std::int64_t along = wrap_dim("backward", dim, std::ssize(shape));
    Dims spread(shape.size(), 1);
    spread[along] = shape[along];
    const Tensor positions = arange(0, shape[along], 1, DType::Int64, g.device()).view(spread);
    const Dims kept = kept_shape(shape, {dim});
    return {where(eq(positions, saved.get().reshape(kept)), g.reshape(kept), 0)};
  };
  return {Variable::record(name, values, {&input}, backward), indices};
}

Variable softmax(bool logarithm, const Variable& input, std::int64_t dim) {
  const std::string_view name = logarithm ? "log_softmax" : "softmax";
  const Tensor result = (logarithm ? log_softmax : tensorsmith::softmax)(input.value(), dim, {});
  return Variable::record(
      name, result, {&input},
      [y = Saved(name, result), logarithm, dim](const Tensor& g, const auto&) -> Gradients {
        if (logarithm) return {sub(g, mul(exp(y.get()), tensorsmith::sum(g, {dim}, true)))};
        return {mul(y.get(), sub(g, tensorsmith::sum(mul(g, y.get()), {dim}, true)))};
      });
}

Variable mse_loss(const Variable& input, const Variable& target, Reduction reduction) {
  return Variable::record(
      "mse_loss", tensorsmith::mse_loss(input.value(), target.value(), reduction),
      {&input, &target},
      [a = Saved("mse_loss", input.value()), b = Saved("mse_loss", target.value()), reduction](
          const Tensor& g, const std::vector<bool>& wanted) -> Gradients {
        const Tensor errors = sub(a.get(), b.get());
        const double count = reduction == Reduction::Mean ? static_cast<double>(errors.numel()) : 1;
        const Tensor of_input = mul(mul(errors, 2 / count), g);
        return {of_input, wanted[1] ? std::optional(neg(of_input)) : std::nullopt};
      });
}

}  // namespace tensorsmith::detail::autograd
