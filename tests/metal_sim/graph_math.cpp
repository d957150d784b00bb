#include "graph_math.h"

#include <algorithm>
#include <cmath>

namespace metal_sim {
namespace {

enum Input : unsigned char {
  kSource,
  kRecurrent,
  kInputWeight,
  kBias,
  kState,
  kCell,
  kZ,
  kCells,
  kOfStates,
  kOfState,
  kOfCell
};

double logistic(double x) { return 1 / (1 + std::exp(-x)); }

// Apple does not say what z holds. Here it is the gates before activation, unlike the product's.
struct Gates {
  Gates(const double* z, std::size_t hidden)
      : i(logistic(z[0])),
        f(logistic(z[hidden])),
        g(std::tanh(z[2 * hidden])),
        o(logistic(z[3 * hidden])) {}
  double i, f, g, o;
};

}  // namespace

void add_product(double* out, Matrix a, Matrix b, std::size_t m, std::size_t k, std::size_t n) {
  for (std::size_t row = 0; row < m; ++row) {
    for (std::size_t term = 0; term < k; ++term) {
      const double factor = a.data[a.transposed ? term * m + row : row * k + term];
      for (std::size_t column = 0; column < n; ++column) {
        out[row * n + column] +=
            factor * b.data[b.transposed ? column * k + term : term * n + column];
      }
    }
  }
}

std::vector<Values> lstm(const LstmSizes& sizes, const std::vector<Values>& in) {
  const auto [steps, batch, width, hidden] = sizes;
  const std::size_t state = batch * hidden;
  Values states(steps * state);
  Values cells(steps * state);
  Values z(4 * steps * state);
  for (std::size_t i = 0; i < z.size(); ++i) z[i] = in[kBias][i % (4 * hidden)];
  add_product(z.data(), {in[kSource].data()}, {in[kInputWeight].data(), true}, steps * batch, width,
              4 * hidden);
  for (std::size_t t = 0; t < steps; ++t) {
    const double* h = t == 0 ? in[kState].data() : &states[(t - 1) * state];
    const double* c = t == 0 ? in[kCell].data() : &cells[(t - 1) * state];
    add_product(&z[4 * t * state], {h}, {in[kRecurrent].data(), true}, batch, hidden, 4 * hidden);
    for (std::size_t j = 0; j < state; ++j) {
      const Gates gates(&z[4 * (t * state + j - j % hidden) + j % hidden], hidden);
      cells[t * state + j] = gates.f * c[j] + gates.i * gates.g;
      states[t * state + j] = gates.o * std::tanh(cells[t * state + j]);
    }
  }
  return {states, cells, z};
}

std::vector<Values> lstm_gradients(const LstmSizes& sizes, const std::vector<Values>& in) {
  const auto [steps, batch, width, hidden] = sizes;
  const std::size_t state = batch * hidden;
  const auto z_index = [&, hidden = hidden](std::size_t j) {
    return 4 * (j - j % hidden) + j % hidden;
  };
  std::vector<Values> of;
  of.reserve(kZ);
  for (int input = kSource; input <= kBias; ++input) of.emplace_back(in[input].size());
  of.push_back(in[kOfState]);
  of.push_back(in[kOfCell]);
  for (std::size_t t = steps; t-- > 0;) {
    Values dz(4 * state);
    Values previous = in[kState];
    for (std::size_t j = 0; j < state; ++j) {
      const std::size_t at = t * state + j;
      const Gates gates(&in[kZ][z_index(at)], hidden);
      const double squashed = std::tanh(in[kCells][at]);
      const double dh = of[kState][j] + in[kOfStates][at];
      const double dc = of[kCell][j] + dh * gates.o * (1 - squashed * squashed);
      const double old_cell = t == 0 ? in[kCell][j] : in[kCells][at - state];
      if (t > 0) previous[j] = Gates(&in[kZ][z_index(at - state)], hidden).o * std::tanh(old_cell);
      dz[z_index(j)] = dc * gates.g * gates.i * (1 - gates.i);
      dz[z_index(j) + hidden] = dc * old_cell * gates.f * (1 - gates.f);
      dz[z_index(j) + 2 * hidden] = dc * gates.i * (1 - gates.g * gates.g);
      dz[z_index(j) + 3 * hidden] = dh * squashed * gates.o * (1 - gates.o);
      of[kCell][j] = dc * gates.f;
    }
    std::ranges::fill(of[kState], 0);
    const std::size_t source = t * batch * width;
    add_product(of[kState].data(), {dz.data()}, {in[kRecurrent].data()}, batch, 4 * hidden, hidden);
    add_product(&of[kSource][source], {dz.data()}, {in[kInputWeight].data()}, batch, 4 * hidden,
                width);
    add_product(of[kRecurrent].data(), {dz.data(), true}, {previous.data()}, 4 * hidden, batch,
                hidden);
    add_product(of[kInputWeight].data(), {dz.data(), true}, {&in[kSource][source]}, 4 * hidden,
                batch, width);
    for (std::size_t i = 0; i < dz.size(); ++i) of[kBias][i % (4 * hidden)] += dz[i];
  }
  return of;
}

}  // namespace metal_sim
