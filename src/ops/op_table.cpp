// The table of element-wise operations, and their public functions.
#include <stdexcept>

#include "kernels/map.h"
#include "ops/elementwise.h"

namespace tensorsmith {

using detail::elementwise;
using detail::Op;

std::span<const detail::OpInfo> detail::op_table() {
  using namespace tensorsmith_kernels;
  using enum OpInfo::Kind;
  static constexpr OpInfo kTable[] = {
      {Op::Add, "add", kAdd, Any, {"input", "other", "alpha"}},
      {Op::Sub, "sub", kAdd, Number, {"input", "other", "alpha"}},
      {Op::Mul, "mul", kMul, Any, {"input", "other"}},
      {Op::Div, "div", kDiv, Floating, {"input", "other"}},
      {Op::DivTrunc, "div", kDivTrunc, Number, {"input", "other"}},
      {Op::DivFloor, "floor_divide", kDivFloor, Number, {"input", "other"}},
      {Op::Remainder, "remainder", kRemainder, Number, {"input", "other"}},
      {Op::Pow, "pow", kPow, Any, {"input", "exponent"}},
      {Op::Maximum, "maximum", kMaximum, Any, {"input", "other"}},
      {Op::Minimum, "minimum", kMinimum, Any, {"input", "other"}},
      {Op::Clamp, "clamp", kClamp, Number, {"input", "min", "max"}},
      {Op::ClampMin, "clamp", kMaximum, Number, {"input", "min"}},
      {Op::ClampMax, "clamp", kMinimum, Number, {"input", "max"}},
      {Op::Where, "where", kWhere, Any, {"condition", "input", "other"}},
      {Op::Eq, "eq", kEq, Test, {"input", "other"}},
      {Op::Ne, "ne", kNe, Test, {"input", "other"}},
      {Op::Lt, "lt", kLt, Test, {"input", "other"}},
      {Op::Le, "le", kLe, Test, {"input", "other"}},
      {Op::Gt, "gt", kGt, Test, {"input", "other"}},
      {Op::Ge, "ge", kGe, Test, {"input", "other"}},
      {Op::And, "bitwise_and", kAnd, Bitwise, {"input", "other"}},
      {Op::Or, "bitwise_or", kOr, Bitwise, {"input", "other"}},
      {Op::Xor, "bitwise_xor", kXor, Bitwise, {"input", "other"}},
      {Op::Not, "bitwise_not", kXor, Bitwise, {"input"}},
      {Op::Neg, "neg", kMul, Number, {"input"}},
      {Op::Abs, "abs", kAbs, Number, {"input"}},
      {Op::Exp, "exp", kExp, Floating, {"input"}},
      {Op::Log, "log", kLog, Floating, {"input"}},
      {Op::Sqrt, "sqrt", kSqrt, Floating, {"input"}},
      {Op::Sigmoid, "sigmoid", kSigmoid, Floating, {"input"}},
      {Op::Tanh, "tanh", kTanh, Floating, {"input"}},
      {Op::Relu, "relu", kMaximum, Number, {"input"}},
      {Op::IsFinite, "isfinite", kIsFinite, Test, {"input"}},
  };
  return kTable;
}

#define TENSORSMITH_BINARY(function, op)                                 \
  Tensor function(const Operand& input, const Operand& other, Out out) { \
    return elementwise(Op::op, {input, other}, out);                     \
  }
#define TENSORSMITH_UNARY(function, op) \
  Tensor function(const Tensor& input, Out out) { return elementwise(Op::op, {input}, out); }

TENSORSMITH_BINARY(mul, Mul)
TENSORSMITH_BINARY(remainder, Remainder)
TENSORSMITH_BINARY(pow, Pow)
TENSORSMITH_BINARY(maximum, Maximum)
TENSORSMITH_BINARY(minimum, Minimum)
TENSORSMITH_BINARY(eq, Eq)
TENSORSMITH_BINARY(ne, Ne)
TENSORSMITH_BINARY(lt, Lt)
TENSORSMITH_BINARY(le, Le)
TENSORSMITH_BINARY(gt, Gt)
TENSORSMITH_BINARY(ge, Ge)
TENSORSMITH_BINARY(bitwise_and, And)
TENSORSMITH_BINARY(bitwise_or, Or)
TENSORSMITH_BINARY(bitwise_xor, Xor)
TENSORSMITH_UNARY(bitwise_not, Not)
TENSORSMITH_UNARY(neg, Neg)
TENSORSMITH_UNARY(abs, Abs)
TENSORSMITH_UNARY(exp, Exp)
TENSORSMITH_UNARY(log, Log)
TENSORSMITH_UNARY(sqrt, Sqrt)
TENSORSMITH_UNARY(sigmoid, Sigmoid)
TENSORSMITH_UNARY(tanh, Tanh)
TENSORSMITH_UNARY(relu, Relu)
TENSORSMITH_UNARY(isfinite, IsFinite)

Tensor add(const Operand& input, const Operand& other, const Scalar& alpha, Out out) {
  return elementwise(Op::Add, {input, other, alpha}, out);
}

Tensor sub(const Operand& input, const Operand& other, const Scalar& alpha, Out out) {
  return elementwise(Op::Sub, {input, other, alpha}, out);
}

Tensor div(const Operand& input, const Operand& other, Rounding rounding, Out out) {
  constexpr Op kByRounding[] = {Op::Div, Op::DivTrunc, Op::DivFloor};
  return elementwise(kByRounding[static_cast<int>(rounding)], {input, other}, out);
}

Tensor where(const Tensor& condition, const Operand& input, const Operand& other, Out out) {
  return elementwise(Op::Where, {condition, input, other}, out);
}

Tensor clamp(const Tensor& input, const std::optional<Operand>& min,
             const std::optional<Operand>& max, Out out) {
  if (min && max) return elementwise(Op::Clamp, {input, *min, *max}, out);
  if (min) return elementwise(Op::ClampMin, {input, *min}, out);
  if (max) return elementwise(Op::ClampMax, {input, *max}, out);
  throw std::invalid_argument("clamp: give min, max or both");
}

}  // namespace tensorsmith
