#pragma once

#include <cstdint>
#include <optional>

#include "core/routines.h"

namespace tensorsmith::detail::metal {

/// What MPSGraph is known to do right on this Mac, and soon enough for the watchdog.
class GraphRules {
 public:
  GraphRules();

  bool allows(const Call& call) const;
  std::optional<ProductSide> side_to_halve(const ProductShape& shape, DType dtype) const;

 private:
  bool has_bfloat16_;
  bool has_wide_products_;
  bool has_wide_bfloat16_products_;
};

/// What a call costs, in the steps of gpu::Limits.
std::uint64_t steps_of(const Call& call);

}  // namespace tensorsmith::detail::metal
