// Gradients of matmul, linear and the LSTM.
#include "autograd/functions.h"
#include "ops/lstm.h"
#include "ops/lstm_layer.h"
#include "ops/matmul.h"

namespace tensorsmith::detail::autograd {
namespace {

struct VariableSteps {
  static const Tensor& tensor(const Variable& value) { return value.value(); }
  static Variable cast(const Variable& value, DType dtype) {
    return value.value().dtype() == dtype ? value
                                          : same_elements("to", value, value.value().to(dtype));
  }
  static Variable add(const Variable& a, const Variable& b) {
    return autograd::apply(Op::Add, {&a, &b, Scalar(1)});
  }
  static Variable select_rows(const Variable& value, const Tensor& index) {
    return autograd::index_select(value, 0, index);
  }
  static constexpr auto view = autograd::view;
  static constexpr auto cat = autograd::cat;
  static constexpr auto stack = autograd::stack;

  static Variable layer(const std::vector<Variable>& inputs) {
    const LstmTrace trace = lstm_forward(values_of(inputs));
    std::vector<Saved> unchanged{{"lstm", trace.states}};
    for (const Tensor& input : trace.inputs) unchanged.emplace_back("lstm", input);
    return Variable::record("lstm", trace.states, pointers_to(inputs),
                            [trace, unchanged](const Tensor& g, const auto&) {
                              for (const Saved& saved : unchanged) saved.get();
                              const std::vector<Tensor> gradients = lstm_backward(trace, g);
                              return Gradients(gradients.begin(), gradients.end());
                            });
  }
};

}  // namespace

Variable matmul(const Variable& input, const Variable& other) {
  return Variable::record(
      "matmul", tensorsmith::matmul(input.value(), other.value()), {&input, &other},
      [left = Saved("matmul", input.value()), right = Saved("matmul", other.value()),
       left_is_vector = input.value().dim() == 1,
       right_is_vector = other.value().dim() == 1](Tensor g, const std::vector<bool>& wanted) {
        if (right_is_vector) g = g.unsqueeze(-1);
        if (left_is_vector) g = g.unsqueeze(-2);
        Gradients gradients(2);
        if (wanted[0]) {
          gradients[0] = tensorsmith::matmul(
              g, right_is_vector ? right.get().unsqueeze(0) : right.get().transpose(-1, -2));
        }
        if (wanted[1]) {
          const Tensor product = tensorsmith::matmul(
              left_is_vector ? left.get().unsqueeze(1) : left.get().transpose(-1, -2), g);
          gradients[1] = right_is_vector ? product.select(-1, 0) : product;
        }
        return gradients;
      });
}

Variable linear(const Variable& input, const Variable& weight, const Variable* bias) {
  const Tensor result = tensorsmith::linear(
      input.value(), weight.value(), bias != nullptr ? std::optional(bias->value()) : std::nullopt);
  return Variable::record(
      "linear", result, {&input, &weight, bias},
      [x = Saved("linear", input.value()), w = Saved("linear", weight.value()),
       is_vector = weight.value().dim() == 1](const Tensor& g, const std::vector<bool>& wanted) {
        const Tensor columns = is_vector ? g.unsqueeze(-1) : g;
        Gradients gradients{std::nullopt, std::nullopt, g};
        if (wanted[0]) gradients[0] = tensorsmith::matmul(columns, as_rows(w.get()));
        if (wanted[1])
          gradients[1] = tensorsmith::matmul(as_rows(columns).transpose(0, 1), as_rows(x.get()));
        return gradients;
      });
}

std::array<Variable, 3> lstm(const Variable& input, const std::vector<Variable>& hx,
                             const std::vector<Variable>& weights, const LstmOptions& options) {
  check_lstm(input.value(), values_of(hx), values_of(weights), options);
  return run_lstm<VariableSteps>(input, hx, weights, options);
}

}  // namespace tensorsmith::detail::autograd
