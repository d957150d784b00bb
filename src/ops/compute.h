// What the arithmetic operations have in common.
#pragma once

#include <initializer_list>
#include <span>
#include <string_view>
#include <vector>

#include "core/memory.h"
#include "core/traversal.h"
#include "ops/checks.h"
#include "tensorsmith/ops.h"

namespace tensorsmith::detail {

/// Checks that the arguments share a device, and that it is not meta.
void check_have_data(std::string_view operation, const std::vector<Argument>& arguments);
/// Checks that too, `out` included, and that the arguments have dtypes to compute with.
void check_arguments(std::string_view operation, std::vector<Argument> arguments, Out out = {});
void check_computable(std::string_view operation, std::string_view what, DType dtype,
                      Device device);
void check_same_dtype(std::string_view operation, const std::vector<Argument>& arguments);
void check_floating(std::string_view operation, const Argument& argument);
/// Checks that `out`, if given, can take a result.
void check_out(std::string_view operation, Out out, const Dims& shape, DType dtype);
/// The result, or `out` with the result copied in.
Tensor deliver(const Tensor& result, Out out);

/// Nothing if the shapes do not broadcast.
std::optional<Dims> broadcast_shapes(const Dims& a, const Dims& b);
/// The dtype in which kernels compute with elements of `dtype`.
DType domain_of(DType dtype);

/// Queues a kernel over a traversal. `tensors[k]` holds operand k, and is null if there is none.
/// The first `written` of them are written.
void run_kernel(const Traversal& traversal, std::span<const Tensor* const> tensors,
                ComputeArgs args, std::size_t written = 1);

}  // namespace tensorsmith::detail
