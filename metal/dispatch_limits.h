#pragma once

#include "gpu/plan.h"

namespace tensorsmith::detail::metal {

/// macOS kills a command buffer that holds the GPU for seconds; one dispatch of 2^34 steps has been
/// seen to die. No dispatch or command buffer of ours holds more than this.
inline constexpr gpu::Limits kDispatchLimits{.steps = 1 << 27, .steps_per_thread = 1 << 15};

}  // namespace tensorsmith::detail::metal
