#include "ops/lstm_layer.h"

#include "core/dtypes.h"
#include "ops/compute.h"
#include "ops/library.h"
#include "ops/matmul.h"
#include "tensorsmith/error.h"
#include "tensorsmith/factories.h"

namespace tensorsmith::detail {
namespace {

enum Input : std::uint8_t { kX, kInputWeight, kRecurrentWeight, kBias, kH0, kC0 };

// The operands are those of kernels::CellArgs; the first is [N,4H].
void step_cells(const std::array<const Tensor*, 4>& tensors, bool backward) {
  const std::uint64_t batch = tensors[0]->size(0);
  const std::uint64_t hidden = tensors[0]->size(1) / 4;
  const std::uint64_t width = itemsize(tensors[0]->dtype());
  const std::uint64_t row = hidden * width;
  const Traversal traversal(
      tensors, {{hidden, {width, width, width, width}}, {batch, {4 * row, row, row, 4 * row}}});
  const kernels::CellArgs args{
      {}, hidden, batch * hidden, kernel_type(tensors[0]->dtype()), backward ? 1U : 0U};
  run_kernel(traversal, tensors, args, backward ? 2 : 3);
}

}  // namespace

LstmTrace lstm_forward(std::vector<Tensor> inputs) {
  for (Tensor& input : inputs) input = input.contiguous();
  const Tensor& x = inputs[kX];
  const std::int64_t steps = x.size(0);
  const std::int64_t batch = x.size(1);
  const std::int64_t hidden = inputs[kH0].size(1);
  const auto make = [&](const Dims& shape) { return empty(shape, x.dtype(), x.device()); };
  LstmTrace trace{inputs, make({steps + 1, batch, hidden}), make({steps + 1, batch, hidden}),
                  make({steps, batch, 4 * hidden})};
  if (batch == 0) return trace;
  trace.cells[0].copy_(inputs[kC0]);
  trace.by_library =
      try_call(Routine::Lstm, inputs,
               {trace.states.narrow(0, 0, steps), trace.cells.narrow(0, 1, steps), trace.gates});
  if (!trace.by_library) {
    linear(x, inputs[kInputWeight], inputs[kBias], trace.gates);
    const Tensor recurrent = inputs[kRecurrentWeight].transpose(0, 1);
    Tensor h = inputs[kH0];
    for (std::int64_t t = 0; t < steps; ++t) {
      const Tensor gates = trace.gates[t];
      const Tensor cells = trace.cells[t];
      multiply_into(gates, h, recurrent, true);
      h = trace.states[t];
      step_cells({&gates, &h, &cells, nullptr}, false);
    }
  }
  trace.states[steps].copy_(trace.cells[steps]);
  return trace;
}

std::vector<Tensor> lstm_backward(const LstmTrace& trace, const Tensor& gradient) {
  const std::vector<Tensor>& inputs = trace.inputs;
  const std::int64_t steps = inputs[kX].size(0);
  const auto zeros_shaped = [&](const Dims& shape) {
    return zeros(shape, gradient.dtype(), gradient.device());
  };
  if (trace.by_library || gradient.numel() == 0) {
    std::vector<Tensor> results;
    results.reserve(inputs.size());
    for (const Tensor& input : inputs) results.push_back(zeros_shaped(input.shape()));
    if (gradient.numel() == 0) return results;
    std::vector<Tensor> operands = inputs;
    const Tensor dense = gradient.contiguous();
    operands.insert(operands.end(),
                    {trace.cells.narrow(0, 1, steps), trace.gates, dense.narrow(0, 0, steps),
                     zeros_shaped(inputs[kH0].shape()), dense[steps]});
    if (try_call(Routine::LstmGradient, operands, results)) return results;
    throw Error("lstm: the device's library took the forward pass but not the backward one");
  }

  const Tensor of_gates = empty(trace.gates.shape(), gradient.dtype(), gradient.device());
  const Tensor of_state = zeros_shaped({2, gradient.size(1), gradient.size(2)});
  const Tensor of_h = of_state[0];
  of_state[1].copy_(gradient[steps]);
  for (std::int64_t t = steps; t-- > 0;) {
    const Tensor out = of_gates[t];
    const Tensor cells = trace.cells[t];
    const Tensor gates = trace.gates[t];
    add(of_h, gradient[t], 1, of_h);
    step_cells({&out, &of_h, &cells, &gates}, true);
    multiply_into(of_h, out, inputs[kRecurrentWeight], false);
  }
  const Tensor columns = as_rows(of_gates).transpose(0, 1);
  const Tensor earlier = cat({inputs[kH0].unsqueeze(0), trace.states.narrow(0, 0, steps - 1)});
  return {matmul(of_gates, inputs[kInputWeight]),
          matmul(columns, as_rows(inputs[kX])),
          matmul(columns, as_rows(earlier)),
          sum(of_gates, {0, 1}),
          of_h,
          of_state[1]};
}

}  // namespace tensorsmith::detail
