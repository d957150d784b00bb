#include "graph_rules.h"

#import <Foundation/Foundation.h>

#include <algorithm>

#include "dispatch_limits.h"

namespace tensorsmith::detail::metal {
namespace {

// Before macOS 14.4, a longer side gives wrong values. With bfloat16 it was seen to fail on 14.
constexpr std::int64_t kLongestSafeSide = 32768;
// On M1 and M2, a product of more terms reads beyond its operands, unless a side is thin.
constexpr std::int64_t kMostSafeTerms = 32766;
constexpr std::int64_t kWidestThinSide = 15;
// MPSNDArray aborts on 2^31 elements, and on some systems on 2^32 bytes.
constexpr std::int64_t kMostElements = (1 << 30) - 1;
// This makes the largest call 2^38 multiply-adds, which at an M1's rated speed is 0.2 s.
constexpr double kMultiplicationsPerStep = 2048;

bool is_at_least(NSInteger major, NSInteger minor) {
  return [NSProcessInfo.processInfo isOperatingSystemAtLeastVersion:{major, minor, 0}];
}

double steps_of(const ProductShape& shape) {
  return static_cast<double>(shape.batch * shape.rows * shape.terms) *
         static_cast<double>(shape.columns) / kMultiplicationsPerStep;
}

// For an LSTM, one product as large as the input's and the state's together.
ProductShape product_in(const Call& call) {
  const auto& first = call.inputs[0].sizes;
  if (is_product(call.routine)) return {first[0], first[1], first[2], call.inputs[1].sizes[2]};
  const auto& recurrent = call.inputs[2].sizes;
  return {1, first[0] * first[1], first[2] + recurrent[2], recurrent[1]};
}

// A batch falls apart for nothing. Otherwise the longest side keeps the pieces square.
ProductSide cheapest_to_halve(const ProductShape& shape) {
  if (shape.batch > 1) return ProductSide::Batch;
  if (shape.terms > std::max(shape.rows, shape.columns)) return ProductSide::Terms;
  return shape.rows >= shape.columns ? ProductSide::Rows : ProductSide::Columns;
}

}  // namespace

GraphRules::GraphRules()
    : has_bfloat16_(is_at_least(14, 0)),
      has_wide_products_(is_at_least(14, 4)),
      has_wide_bfloat16_products_(is_at_least(15, 0)) {}

std::optional<ProductSide> GraphRules::side_to_halve(const ProductShape& shape, DType dtype) const {
  const auto [batch, rows, terms, columns] = shape;
  if (!(dtype == DType::BFloat16 ? has_wide_bfloat16_products_ : has_wide_products_)) {
    if (batch > kLongestSafeSide) return ProductSide::Batch;
    if (rows > kLongestSafeSide) return ProductSide::Rows;
    if (columns > kLongestSafeSide) return ProductSide::Columns;
    if (terms > kLongestSafeSide) return ProductSide::Terms;
  }
  if (terms > kMostSafeTerms && std::min(rows, columns) > kWidestThinSide)
    return ProductSide::Terms;
  if (batch * std::max({rows * terms, terms * columns, rows * columns}) > kMostElements ||
      steps_of(shape) > kDispatchLimits.steps) {
    return cheapest_to_halve(shape);
  }
  return std::nullopt;
}

bool GraphRules::allows(const Call& call) const {
  const ProductShape shape = product_in(call);
  const DType dtype = call.outputs[0].dtype;
  if (call.routine == Routine::AddProduct || side_to_halve(shape, dtype)) return false;
  if (call.routine == Routine::Product) {
    return dtype == DType::Float32 || dtype == DType::Float16 ||
           (dtype == DType::BFloat16 && has_bfloat16_);
  }
  // The backward pass sums over each side in turn. Both passes decide alike, as they share gates.
  return dtype == DType::Float32 &&
         std::max({shape.rows, shape.terms, shape.columns}) <= kMostSafeTerms;
}

std::uint64_t steps_of(const Call& call) {
  // A thin product takes as long as moving its operands does.
  std::uint64_t bytes = 0;
  for (const auto* arrays : {&call.inputs, &call.outputs}) {
    for (const Array& array : *arrays) bytes += array.numel() * itemsize(array.dtype);
  }
  return std::max(bytes / gpu::kBytesPerStep,
                  static_cast<std::uint64_t>(steps_of(product_in(call))));
}

}  // namespace tensorsmith::detail::metal
