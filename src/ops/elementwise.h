// Every element-wise operation, from one table.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "tensorsmith/ops.h"

namespace tensorsmith::detail {

enum class Op : std::uint8_t {
  // clang-format off
  Add, Sub, Mul, Div, DivTrunc, DivFloor, Remainder, Pow, Maximum, Minimum,
  Clamp, ClampMin, ClampMax, Where, Eq, Ne, Lt, Le, Gt, Ge, And, Or, Xor, Not,
  Neg, Abs, Exp, Log, Sqrt, Sigmoid, Tanh, Relu, IsFinite
  // clang-format on
};

struct OpInfo {
  enum Kind : std::uint8_t {
    Any,       ///< the result has the promoted dtype
    Number,    ///< the same, but not for bool
    Floating,  ///< integers become float32
    Test,      ///< the result is bool
    Bitwise,   ///< not for floats
  };

  Op op;
  std::string_view name;
  std::uint32_t kernel;
  Kind kind;
  std::array<const char*, 3> parameters;
};

/// In the order of Op.
std::span<const OpInfo> op_table();
inline const OpInfo& info_of(Op op) { return op_table()[static_cast<std::size_t>(op)]; }

/// `operands` has one entry for each of the operation's parameters.
Tensor elementwise(Op op, std::vector<Operand> operands, Out out = {});

}  // namespace tensorsmith::detail
