// One layer of an LSTM in one direction. Its tensors have one device and are float32 or float64.
#pragma once

#include <vector>

#include "tensorsmith/tensor.h"

namespace tensorsmith::detail {

struct LstmTrace {
  /// x [T,N,I], input weight [4H,I], recurrent weight [4H,H], bias [4H], h0 and c0 [N,H].
  std::vector<Tensor> inputs;
  Tensor states;  ///< [T+1,N,H]: every h, and then the last c
  Tensor cells;   ///< [T+1,N,H]: c0, and then every c
  Tensor gates;   ///< [T,N,4H], in a form that only whoever computed them knows
  bool by_library = false;
};

LstmTrace lstm_forward(std::vector<Tensor> inputs);
/// The gradient of each input, given that of `states`.
std::vector<Tensor> lstm_backward(const LstmTrace& trace, const Tensor& gradient);

}  // namespace tensorsmith::detail
