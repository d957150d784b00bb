#pragma once

#include "core/backend.h"

namespace tensorsmith::detail::cpu {

void fill(const kernels::FillArgs& args);
void copy(const kernels::CopyArgs& args);
void transpose(const kernels::TransposeArgs& args);

inline constexpr std::uint32_t kTileEdge = 128;

}  // namespace tensorsmith::detail::cpu
