#pragma once

#include <cstdint>

namespace tensorsmith::detail::host {

/// Casts adjacent elements on this thread. The types are src/kernels' and the results its bits.
void cast_dense(void* out, std::uint32_t to, const void* in, std::uint32_t from,
                std::uint64_t count);

/// Moves elements of `width` bytes between two strided runs.
void move_run(void* out, std::uint64_t out_stride, const void* in, std::uint64_t in_stride,
              std::uint64_t width, std::uint64_t count);

}  // namespace tensorsmith::detail::host
