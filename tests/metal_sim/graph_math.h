// The simulator's own graph arithmetic, in double, sharing nothing with the product's kernels.
#pragma once

#include <cstddef>
#include <vector>

namespace metal_sim {

using Values = std::vector<double>;

/// out[m,n] += a[m,k] b[k,n], where `transposed` stores an operand the other way round.
struct Matrix {
  const double* data;
  bool transposed = false;
};
void add_product(double* out, Matrix a, Matrix b, std::size_t m, std::size_t k, std::size_t n);

struct LstmSizes {
  std::size_t steps;
  std::size_t batch;
  std::size_t width;
  std::size_t hidden;
};

/// source, recurrent weight, input weight, bias, state, cell -> states, cells, z
std::vector<Values> lstm(const LstmSizes& sizes, const std::vector<Values>& in);
/// The same inputs, then z, cells and the gradients of states, last state and last cell
/// -> the gradients of the first six
std::vector<Values> lstm_gradients(const LstmSizes& sizes, const std::vector<Values>& in);

}  // namespace metal_sim
