// Stacks layers and directions into an LSTM, for plain tensors and for those that record gradients.
#pragma once

#include <array>
#include <vector>

#include "ops/compute.h"
#include "tensorsmith/factories.h"

namespace tensorsmith::detail {

void check_lstm(const Tensor& input, const std::vector<Tensor>& hx,
                const std::vector<Tensor>& weights, const LstmOptions& options);

/// Returns the output, h_n and c_n of checked arguments. `Steps` gives the operations on `Value`.
template <typename Steps, typename Value>
std::array<Value, 3> run_lstm(const Value& input, const std::vector<Value>& hx,
                              const std::vector<Value>& weights, const LstmOptions& options) {
  const Tensor& given = Steps::tensor(input);
  const DType domain = domain_of(given.dtype());
  const bool batched = given.dim() == 3;
  const auto time_first = [&](const Value& value) {
    if (!batched) return Steps::view(value, [](const Tensor& t) { return t.unsqueeze(1); });
    if (!options.batch_first) return value;
    return Steps::view(value, [](const Tensor& t) { return t.transpose(0, 1); });
  };
  const auto row = [](const Value& value, std::int64_t index) {
    return Steps::view(value, [index](const Tensor& t) { return t[index]; });
  };

  Value x = Steps::cast(time_first(input), domain);
  const std::int64_t steps = Steps::tensor(x).size(0);
  const std::int64_t hidden = Steps::tensor(weights[1]).size(1);
  const Dims state_shape{Steps::tensor(x).size(1), hidden};
  const auto zero = [&](const Dims& shape) { return Value(zeros(shape, domain, given.device())); };
  const auto reversed = [&](const Value& value) {
    return Steps::select_rows(value, arange(steps - 1, -1, -1, DType::Int64, given.device()));
  };

  std::array<std::vector<Value>, 2> last;
  auto weight = weights.begin();
  const auto next_weight = [&] { return Steps::cast(*weight++, domain); };
  for (std::int64_t layer = 0; layer < options.num_layers; ++layer) {
    std::vector<Value> halves;
    for (int backwards = 0; backwards <= (options.bidirectional ? 1 : 0); ++backwards) {
      std::vector<Value> inputs{backwards != 0 ? reversed(x) : x, next_weight(), next_weight()};
      inputs.push_back(options.bias ? next_weight() : zero({4 * hidden}));
      if (options.bias) inputs.back() = Steps::add(inputs.back(), next_weight());
      for (std::size_t k = 0; k < 2; ++k) {
        const auto place = [batched, index = std::ssize(last[0])](const Tensor& t) {
          return batched ? t[index] : t[index].unsqueeze(0);
        };
        inputs.push_back(hx.empty() ? zero(state_shape)
                                    : Steps::cast(Steps::view(hx[k], place), domain));
      }
      const Value states = Steps::layer(inputs);
      const Value all =
          Steps::view(states, [steps](const Tensor& t) { return t.narrow(0, 0, steps); });
      halves.push_back(backwards != 0 ? reversed(all) : all);
      last[0].push_back(row(states, steps - 1));
      last[1].push_back(row(states, steps));
    }
    x = halves.size() == 1 ? halves[0] : Steps::cat(halves, 2);
  }

  std::array<Value, 3> results{batched ? time_first(x) : x, Steps::stack(last[0], 0),
                               Steps::stack(last[1], 0)};
  for (Value& result : results) {
    if (!batched) result = Steps::view(result, [](const Tensor& t) { return t.select(1, 0); });
    result = Steps::cast(result, given.dtype());
  }
  return results;
}

}  // namespace tensorsmith::detail
