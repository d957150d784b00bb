// Gradients of views, copies, joins and row selection.
#include "autograd/functions.h"
#include "core/text.h"
#include "ops/checks.h"
#include "ops/rows.h"
#include "tensorsmith/error.h"
#include "tensorsmith/factories.h"

namespace tensorsmith::detail::autograd {

std::vector<Tensor> values_of(const std::vector<Variable>& variables) {
  std::vector<Tensor> values;
  values.reserve(variables.size());
  for (const Variable& variable : variables) values.push_back(variable.value());
  return values;
}

std::vector<const Variable*> pointers_to(const std::vector<Variable>& variables) {
  std::vector<const Variable*> pointers;
  pointers.reserve(variables.size());
  for (const Variable& variable : variables) pointers.push_back(&variable);
  return pointers;
}

Variable view(const Variable& input, const View& make) {
  Tensor result = make(input.value());
  if (!input.requires_grad()) return result;
  return Variable::record(
      "a view", std::move(result), {&input},
      [make, shape = input.value().shape()](const Tensor& g, const auto&) -> Gradients {
        const Tensor whole = zeros(shape, g.dtype(), g.device());
        make(whole).copy_(g);
        return {whole};
      });
}

Variable same_elements(std::string_view operation, const Variable& input, Tensor result) {
  if (!input.requires_grad()) return result;
  return Variable::record(
      operation, std::move(result), {&input},
      [shape = input.value().shape()](const Tensor& g, const auto&) -> Gradients {
        return {g.reshape(shape)};
      });
}

Variable expand(const Variable& input, const Dims& sizes) {
  return Variable::record("expand", input.value().expand(sizes), {&input},
                          [](const Tensor& g, const auto&) -> Gradients { return {g}; });
}

Variable without_gradient(std::string_view operation, const Variable& input, Tensor result) {
  return Variable::record(
      operation, std::move(result), {&input}, [operation](const Tensor&, const auto&) -> Gradients {
        throw Error(text("backward: ", operation,
                         " has no gradient; detach() its input, or use other operations"));
      });
}

void assign(Variable& base, const View& make, const Input& source, bool non_blocking) {
  const auto* given = std::get_if<const Variable*>(&source);
  const Variable* variable = given != nullptr ? *given : nullptr;
  const auto write = [&] {
    if (variable == nullptr)
      return static_cast<void>(make(base.value()).fill_(std::get<Scalar>(source)));
    make(base.value()).copy_(variable->value(), non_blocking);
  };
  if (!(base.requires_grad() || (variable != nullptr && variable->requires_grad())) ||
      !grad_enabled())
    return write();
  base.check_rewritable("assignment");
  const Variable history = Variable::record("assignment", base.value(), {&base, variable},
                                            [make](const Tensor& g, const auto&) -> Gradients {
                                              const Tensor rest = g.clone();
                                              make(rest).zero_();
                                              return {rest, make(g)};
                                            });
  write();
  base.take_history(history);
}

Variable cat(const std::vector<Variable>& inputs, std::int64_t dim) {
  const Tensor result = tensorsmith::cat(values_of(inputs), dim);
  std::vector<Dims> shapes;
  shapes.reserve(inputs.size());
  for (const Variable& input : inputs) shapes.push_back(input.value().shape());
  return Variable::record(
      "cat", result, pointers_to(inputs), [shapes, dim](const Tensor& g, const auto&) {
        Gradients parts;
        std::int64_t start = 0;
        for (const Dims& shape : shapes) {
          const bool skipped = shape == Dims{0};
          const std::int64_t size = skipped ? 0 : shape[wrap_dim("cat", dim, g.dim())];
          parts.emplace_back(skipped ? empty(shape, g.dtype(), g.device())
                                     : g.narrow(dim, start, size));
          start += size;
        }
        return parts;
      });
}

Variable stack(const std::vector<Variable>& inputs, std::int64_t dim) {
  return Variable::record("stack", tensorsmith::stack(values_of(inputs), dim), pointers_to(inputs),
                          [dim](const Tensor& g, const auto&) {
                            Gradients parts;
                            for (std::int64_t i = 0; i < g.size(dim); ++i)
                              parts.emplace_back(g.select(dim, i));
                            return parts;
                          });
}

Variable index_select(const Variable& input, std::int64_t dim, const Tensor& index) {
  return Variable::record(
      "index_select", tensorsmith::index_select(input.value(), dim, index), {&input},
      [saved = Saved("index_select", index), shape = input.value().shape(), dim](
          const Tensor& g, const auto&) -> Gradients {
        return {scatter_rows(g, wrap_dim("index_select", dim, g.dim()), saved.get(), shape)};
      });
}

Variable embedding(const Tensor& input, const Variable& weight,
                   std::optional<std::int64_t> padding) {
  const Tensor result = tensorsmith::embedding(input, weight.value());
  if (padding) weight.value().select(0, *padding);  // Checks its range.
  return Variable::record("embedding", result, {&weight},
                          [saved = Saved("embedding", input), shape = weight.value().shape(),
                           padding](const Tensor& g, const auto&) -> Gradients {
                            const Tensor rows = scatter_rows(
                                g.reshape({saved.get().numel(), shape[1]}), 0, saved.get(), shape);
                            if (padding) rows[*padding].zero_();
                            return {rows};
                          });
}

}  // namespace tensorsmith::detail::autograd
