#include "ops/lstm.h"

#include <stdexcept>

#include "core/text.h"
#include "ops/lstm_layer.h"

namespace tensorsmith {

using namespace detail;

namespace {

struct TensorSteps {
  static Tensor tensor(const Tensor& value) { return value; }
  template <typename View>
  static Tensor view(const Tensor& value, const View& make) {
    return make(value);
  }
  static Tensor cast(const Tensor& value, DType dtype) { return value.to(dtype); }
  static Tensor add(const Tensor& a, const Tensor& b) { return tensorsmith::add(a, b); }
  static Tensor select_rows(const Tensor& value, const Tensor& index) {
    return index_select(value, 0, index);
  }
  static Tensor layer(const std::vector<Tensor>& inputs) { return lstm_forward(inputs).states; }
  static constexpr auto cat = tensorsmith::cat;
  static constexpr auto stack = tensorsmith::stack;
};

void expect_shape(const Argument& argument, const Dims& shape) {
  if (argument.tensor->shape() == shape) return;
  throw std::invalid_argument(
      text("lstm: ", argument.name, " has shape ", argument.tensor->shape(), "; expected ", shape));
}

}  // namespace

void detail::check_lstm(const Tensor& input, const std::vector<Tensor>& hx,
                        const std::vector<Tensor>& weights, const LstmOptions& options) {
  const std::int64_t directions = options.bidirectional ? 2 : 1;
  const std::int64_t each = options.bias ? 4 : 2;
  if (weights.empty() || std::ssize(weights) % (directions * each) != 0 ||
      std::ssize(weights) / (directions * each) != options.num_layers) {
    throw std::invalid_argument(text("lstm: ", weights.size(), " weights were given for ",
                                     options.num_layers, " layers; each layer needs ",
                                     directions * each));
  }
  if (!hx.empty() && hx.size() != 2)
    throw std::invalid_argument("lstm: hx must be the pair (h0, c0)");

  constexpr const char* kKinds[] = {"weight_ih_l", "weight_hh_l", "bias_ih_l", "bias_hh_l"};
  std::vector<Argument> arguments{{"input", &input}};
  if (!hx.empty())
    arguments.insert(arguments.end(), {{"hx[0] (h0)", hx.data()}, {"hx[1] (c0)", &hx[1]}});
  for (std::int64_t i = 0; i < std::ssize(weights); ++i) {
    arguments.push_back({kKinds[i % each] + std::to_string(i / each / directions) +
                             (i / each % directions == 1 ? "_reverse" : ""),
                         &weights[i]});
  }
  check_arguments("lstm", arguments);
  check_same_dtype("lstm", arguments);
  check_floating("lstm", arguments[0]);

  const bool batched = input.dim() == 3;
  const std::int64_t time = batched && options.batch_first ? 1 : 0;
  if ((!batched && input.dim() != 2) || input.size(time) == 0 || input.size(-1) == 0) {
    throw std::invalid_argument(
        text("lstm: input has shape ", input.shape(),
             "; it needs 2 or 3 dimensions, and at least one step and one feature"));
  }
  const std::int64_t hidden =
      weights[1].dim() == 2 ? std::max<std::int64_t>(weights[1].size(1), 1) : 1;
  if (weights[0].dim() == 2 && weights[0].size(1) != input.size(-1)) {
    throw std::invalid_argument(text("lstm: input has shape ", input.shape(),
                                     ", but its last size must be ", weights[0].size(1),
                                     ", the layer's input_size"));
  }
  for (std::int64_t i = 0; i < std::ssize(weights); ++i) {
    Dims shape{4 * hidden};
    if (i % each == 0)
      shape.push_back(i < each * directions ? input.size(-1) : directions * hidden);
    if (i % each == 1) shape.push_back(hidden);
    expect_shape(arguments[1 + hx.size() + i], shape);
  }
  Dims state{options.num_layers * directions, hidden};
  if (batched) state.insert(state.begin() + 1, input.size(1 - time));
  for (std::size_t k = 0; k < hx.size(); ++k) expect_shape(arguments[1 + k], state);
}

LstmResult lstm(const Tensor& input, const std::vector<Tensor>& hx,
                const std::vector<Tensor>& weights, const LstmOptions& options) {
  check_lstm(input, hx, weights, options);
  const auto [output, h_n, c_n] = run_lstm<TensorSteps>(input, hx, weights, options);
  return {output, h_n, c_n};
}

}  // namespace tensorsmith
