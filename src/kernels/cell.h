// One time step of an LSTM, after its matrix products. All operands are dense, and of the domain's
// own type. Gates are [batch, 4, hidden], in the order input, forget, cell, output.
#pragma once

#include "kernels/value.h"

namespace tensorsmith_kernels {

// Forward: 0 is the gates, activated in place; 1 the new h; 2 the old c, which the new c follows
// after `state_step` elements.
// Backward: 0 is the gates' gradient; 1 the gradient of h, which that of c follows, updated in
// place; 2 the two c as above; 3 the activated gates.
struct CellArgs {
  Walk walk;  // one item per element of a state
  u64 hidden;
  u64 state_step;
  u32 type;
  u32 backward;
};

template <typename Math, typename T>
TS_FUNCTION void cell_forward(TS_DEVICE T* gates, TS_DEVICE T* h, TS_DEVICE T* c, u64 hidden,
                              u64 state_step) {
  const T input = sigmoid_of<Math>(gates[0]);
  const T forget = sigmoid_of<Math>(gates[hidden]);
  const T candidate = Math::tanh(gates[2 * hidden]);
  const T output = sigmoid_of<Math>(gates[3 * hidden]);
  const T cell = forget * c[0] + input * candidate;
  gates[0] = input;
  gates[hidden] = forget;
  gates[2 * hidden] = candidate;
  gates[3 * hidden] = output;
  c[state_step] = cell;
  h[0] = output * Math::tanh(cell);
}

template <typename Math, typename T>
TS_FUNCTION void cell_backward(TS_DEVICE T* out, TS_DEVICE T* state, TS_DEVICE const T* c,
                               TS_DEVICE const T* gates, u64 hidden, u64 state_step) {
  const T input = gates[0];
  const T forget = gates[hidden];
  const T candidate = gates[2 * hidden];
  const T output = gates[3 * hidden];
  const T squashed = Math::tanh(c[state_step]);
  const T of_h = state[0];
  const T of_c = state[state_step] + of_h * output * (T(1) - squashed * squashed);
  out[0] = of_c * candidate * input * (T(1) - input);
  out[hidden] = of_c * c[0] * forget * (T(1) - forget);
  out[2 * hidden] = of_c * input * (T(1) - candidate * candidate);
  out[3 * hidden] = of_h * squashed * output * (T(1) - output);
  state[state_step] = of_c * forget;
}

template <typename T>
TS_FUNCTION void run_in(T /*domain*/, Operands operands, TS_CONSTANT CellArgs& args, Place place) {
  TS_DEVICE T* first = reinterpret_cast<TS_DEVICE T*>(operands.base[0] + place.at[0]);
  TS_DEVICE T* state = reinterpret_cast<TS_DEVICE T*>(operands.base[1] + place.at[1]);
  TS_DEVICE T* c = reinterpret_cast<TS_DEVICE T*>(operands.base[2] + place.at[2]);
  if (args.backward == 0) {
    cell_forward<LibraryMath, T>(first, state, c, args.hidden, args.state_step);
  } else {
    TS_DEVICE T* gates = reinterpret_cast<TS_DEVICE T*>(operands.base[3] + place.at[3]);
    cell_backward<LibraryMath, T>(first, state, c, gates, args.hidden, args.state_step);
  }
}

// There is no integer LSTM.
TS_FUNCTION void run_in(i64 /*domain*/, Operands /*operands*/, TS_CONSTANT CellArgs& /*args*/,
                        Place /*place*/) {}

}  // namespace tensorsmith_kernels
