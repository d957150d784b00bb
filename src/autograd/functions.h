// The operations, on variables. Each computes through src/ops and records its gradient if needed.
#pragma once

#include <array>
#include <variant>

#include "autograd/variable.h"
#include "ops/elementwise.h"

namespace tensorsmith::detail::autograd {

using Input = std::variant<const Variable*, Scalar>;

Variable apply(Op op, const std::vector<Input>& inputs);
/// Writes into `out`, which may be the first input.
void apply_into(Variable& out, Op op, const std::vector<Input>& inputs);
/// For `out=`, which has no gradient.
void refuse_recording(std::string_view operation, const std::vector<const Variable*>& inputs);

/// Makes a view in which no element of its argument appears twice.
using View = std::function<Tensor(const Tensor&)>;
Variable view(const Variable& input, const View& make);
/// `result` holds the input's elements in the same order, in another shape, place or dtype.
Variable same_elements(std::string_view operation, const Variable& input, Tensor result);
Variable expand(const Variable& input, const Dims& sizes);
/// `result` comes from the input by an operation that has no gradient, and backward will say so.
Variable without_gradient(std::string_view operation, const Variable& input, Tensor result);
/// Writes `source` into a view of `base`.
void assign(Variable& base, const View& make, const Input& source, bool non_blocking = false);
Variable cat(const std::vector<Variable>& inputs, std::int64_t dim);
Variable stack(const std::vector<Variable>& inputs, std::int64_t dim);
Variable index_select(const Variable& input, std::int64_t dim, const Tensor& index);
Variable embedding(const Tensor& input, const Variable& weight,
                   std::optional<std::int64_t> padding);

Variable sum(const Variable& input, const Dims& dims, bool keepdim, std::optional<DType> dtype);
Variable mean(const Variable& input, const Dims& dims, bool keepdim, std::optional<DType> dtype);
/// Ties share the gradient.
Variable extreme(bool largest, const Variable& input, const Dims& dims, bool keepdim);
/// Values and positions. The gradient goes to the position.
std::array<Variable, 2> extreme_along(bool largest, const Variable& input, std::int64_t dim,
                                      bool keepdim);
Variable softmax(bool logarithm, const Variable& input, std::int64_t dim);
Variable mse_loss(const Variable& input, const Variable& target, Reduction reduction);

Variable matmul(const Variable& input, const Variable& other);
Variable linear(const Variable& input, const Variable& weight, const Variable* bias);
std::array<Variable, 3> lstm(const Variable& input, const std::vector<Variable>& hx,
                             const std::vector<Variable>& weights, const LstmOptions& options);

std::vector<Tensor> values_of(const std::vector<Variable>& variables);
std::vector<const Variable*> pointers_to(const std::vector<Variable>& variables);

}  // namespace tensorsmith::detail::autograd
