// Arithmetic, with PyTorch's broadcasting and type promotion. Each function checks its arguments
// before it does any work. With `out`, the result is written into that view, which is returned;
// passing an input as `out` works in place.
#pragma once

#include <concepts>
#include <cstdint>
#include <optional>
#include <utility>
#include <variant>
#include <vector>

#include "tensorsmith/tensor.h"

namespace tensorsmith {

/// A tensor or a number.
class Operand {
 public:
  Operand(Tensor tensor) : value_(std::move(tensor)) {}
  template <std::convertible_to<Scalar> Number>
  Operand(Number number) : value_(Scalar(number)) {}

  /// Exactly one of these is not null.
  const Tensor* tensor() const { return std::get_if<Tensor>(&value_); }
  const Scalar* scalar() const { return std::get_if<Scalar>(&value_); }

 private:
  std::variant<Tensor, Scalar> value_;
};

using Out = const std::optional<Tensor>&;

enum class Rounding : std::uint8_t { None, Trunc, Floor };

Tensor add(const Operand& input, const Operand& other, const Scalar& alpha = 1, Out out = {});
Tensor sub(const Operand& input, const Operand& other, const Scalar& alpha = 1, Out out = {});
Tensor mul(const Operand& input, const Operand& other, Out out = {});
Tensor div(const Operand& input, const Operand& other, Rounding rounding = {}, Out out = {});
Tensor remainder(const Operand& input, const Operand& other, Out out = {});
Tensor pow(const Operand& input, const Operand& exponent, Out out = {});
Tensor maximum(const Operand& input, const Operand& other, Out out = {});
Tensor minimum(const Operand& input, const Operand& other, Out out = {});
Tensor eq(const Operand& input, const Operand& other, Out out = {});
Tensor ne(const Operand& input, const Operand& other, Out out = {});
Tensor lt(const Operand& input, const Operand& other, Out out = {});
Tensor le(const Operand& input, const Operand& other, Out out = {});
Tensor gt(const Operand& input, const Operand& other, Out out = {});
Tensor ge(const Operand& input, const Operand& other, Out out = {});
Tensor bitwise_and(const Operand& input, const Operand& other, Out out = {});
Tensor bitwise_or(const Operand& input, const Operand& other, Out out = {});
Tensor bitwise_xor(const Operand& input, const Operand& other, Out out = {});
Tensor bitwise_not(const Tensor& input, Out out = {});
Tensor neg(const Tensor& input, Out out = {});
Tensor abs(const Tensor& input, Out out = {});
Tensor exp(const Tensor& input, Out out = {});
Tensor log(const Tensor& input, Out out = {});
Tensor sqrt(const Tensor& input, Out out = {});
Tensor sigmoid(const Tensor& input, Out out = {});
Tensor tanh(const Tensor& input, Out out = {});
Tensor relu(const Tensor& input, Out out = {});
Tensor isfinite(const Tensor& input, Out out = {});
Tensor where(const Tensor& condition, const Operand& input, const Operand& other, Out out = {});
Tensor clamp(const Tensor& input, const std::optional<Operand>& min,
             const std::optional<Operand>& max, Out out = {});

/// Whether shapes and values are the same.
bool equal(const Tensor& input, const Tensor& other);
bool allclose(const Tensor& input, const Tensor& other, double rtol = 1e-5, double atol = 1e-8,
              bool equal_nan = false);

// Reductions. No `dims` means all of them.
Tensor sum(const Tensor& input, const Dims& dims = {}, bool keepdim = false,
           std::optional<DType> dtype = {}, Out out = {});
Tensor mean(const Tensor& input, const Dims& dims = {}, bool keepdim = false,
            std::optional<DType> dtype = {}, Out out = {});
Tensor amax(const Tensor& input, const Dims& dims = {}, bool keepdim = false, Out out = {});
Tensor amin(const Tensor& input, const Dims& dims = {}, bool keepdim = false, Out out = {});
Tensor any(const Tensor& input, const Dims& dims = {}, bool keepdim = false, Out out = {});
Tensor all(const Tensor& input, const Dims& dims = {}, bool keepdim = false, Out out = {});
/// The first position of the extreme value; without `dim`, in the flattened tensor.
Tensor argmax(const Tensor& input, std::optional<std::int64_t> dim = {}, bool keepdim = false,
              Out out = {});
Tensor argmin(const Tensor& input, std::optional<std::int64_t> dim = {}, bool keepdim = false,
              Out out = {});
Tensor softmax(const Tensor& input, std::int64_t dim, Out out = {});
Tensor log_softmax(const Tensor& input, std::int64_t dim, Out out = {});

/// These two wait for the indices, to check their range.
Tensor index_select(const Tensor& input, std::int64_t dim, const Tensor& index, Out out = {});
Tensor embedding(const Tensor& input, const Tensor& weight);

Tensor matmul(const Tensor& input, const Tensor& other, Out out = {});
Tensor linear(const Tensor& input, const Tensor& weight, const std::optional<Tensor>& bias = {},
              Out out = {});

enum class Reduction : std::uint8_t { None, Mean, Sum };
Tensor mse_loss(const Tensor& input, const Tensor& target, Reduction reduction = Reduction::Mean);

struct LstmOptions {
  std::int64_t num_layers = 1;
  bool bias = true;
  bool batch_first = false;
  bool bidirectional = false;
};

struct LstmResult {
  Tensor output;
  Tensor h_n;
  Tensor c_n;
};

/// `weights` are in torch.nn.LSTM's order: for each layer and direction, weight_ih, weight_hh and
/// any bias_ih and bias_hh. `hx` is empty, for zeros, or holds h0 and c0.
LstmResult lstm(const Tensor& input, const std::vector<Tensor>& hx,
                const std::vector<Tensor>& weights, const LstmOptions& options = {});

}  // namespace tensorsmith
