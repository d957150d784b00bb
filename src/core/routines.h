// Work that a back end may hand to its vendor's library. What it declines, ops do with kernels.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "core/address.h"
#include "tensorsmith/dtype.h"

namespace tensorsmith::detail {

/// Up to three dimensions of elements, with leading ones of size 1. It is never empty.
struct Array {
  Address address;
  DType dtype = DType::Float32;
  std::array<std::int64_t, 3> sizes{1, 1, 1};
  std::array<std::int64_t, 3> strides{0, 0, 1};  ///< in elements

  std::int64_t numel() const { return sizes[0] * sizes[1] * sizes[2]; }
  /// For the matrices of a product, which are dense along their rows or their columns.
  bool is_transposed() const { return strides[2] != 1; }
  std::int64_t leading_dimension() const { return strides[is_transposed() ? 2 : 1]; }
};

/// Outputs are row-major and share no byte with an input. For an LSTM, T is steps, N the batch, I
/// the input's width and H the state's.
enum class Routine : std::uint8_t {
  Product,     ///< [B,M,K], [B,K,N] -> [B,M,N]
  AddProduct,  ///< the same, added to the output
  /// x [T,N,I], input weight [4H,I], recurrent weight [4H,H], bias [4H], h0 and c0 [N,H]
  /// -> every h and every c [T,N,H], gates [T,N,4H]
  Lstm,
  /// Lstm's inputs, its c and gates, then the gradients of every h, the last h and the last c
  /// -> the gradients of Lstm's inputs
  LstmGradient,
};

struct Call {
  Routine routine;
  std::vector<Array> inputs;
  std::vector<Array> outputs;
};

enum class ProductSide : std::uint8_t { Batch, Rows, Terms, Columns };

struct ProductShape {
  std::int64_t batch;
  std::int64_t rows;
  std::int64_t terms;
  std::int64_t columns;
};

constexpr bool is_product(Routine routine) {
  return routine == Routine::Product || routine == Routine::AddProduct;
}

/// A product of floats whose sizes fit a BLAS's 32-bit arguments.
inline bool suits_blas(const Call& call) {
  const auto fits = [](const Array& array) {
    return std::max(std::ranges::max(array.sizes), array.leading_dimension()) <= INT32_MAX;
  };
  return is_product(call.routine) && is_floating_point(call.outputs[0].dtype) &&
         std::ranges::all_of(call.inputs, fits);
}

}  // namespace tensorsmith::detail
