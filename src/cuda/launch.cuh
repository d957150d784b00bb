#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>

#include "core/checked.h"
#include "cuda/kernels.h"

namespace tensorsmith::detail::cuda {

using namespace kernels;

inline constexpr u32 kBlock = 256;
inline constexpr u64 kMostBlocks = 1 << 30;

/// Splits an address in a walk into a base, which it returns, and a small offset. Kernels add to a
/// real pointer, and the offset keeps the address's alignment.
inline u8* rebase(Walk& walk, u32 operand) {
  const u64 base = walk.offsets[operand] & ~u64{255};
  walk.offsets[operand] -= base;
  return flat_pointer(base);
}

template <u32 PerThread, typename Body>
__global__ void __launch_bounds__(kBlock)
    for_each_item(const __grid_constant__ Body body, u64 first, u64 count) {
  const u64 item = first + u64{blockIdx.x} * (kBlock * PerThread) + threadIdx.x;
#pragma unroll
  for (u32 i = 0; i < PerThread; ++i) {
    if (item + i * kBlock < count) body(item + i * kBlock);
  }
}

/// Calls `body(item)` on the device for each item below `count`.
template <u32 PerThread = 1, typename Body>
void launch(cudaStream_t stream, u64 count, const Body& body) {
  constexpr u64 kPerBlock = kBlock * PerThread;
  for (u64 first = 0; first < count; first += kMostBlocks * kPerBlock) {
    const auto blocks = static_cast<u32>(std::min(kMostBlocks, ceil_div(count - first, kPerBlock)));
    for_each_item<PerThread><<<blocks, kBlock, 0, stream>>>(body, first, count);
  }
}

/// Adjacent elements that move in one access.
template <typename T, u32 Count>
struct alignas(std::min<std::size_t>(16, sizeof(T) * Count)) Pack {
  T at[Count];
};

/// `locate`, with a short way for the one dimension that dense operands have.
template <u32 Operands>
__device__ __forceinline__ Position<Operands> locate_pack(const Walk& walk, u64 item) {
  if (walk.rank != 1) return locate<Operands>(walk, item);
  Position<Operands> position;
  for (u32 k = 0; k < Operands; ++k) position.at[k] = walk.offsets[k] + item * walk.strides[k][0];
  return position;
}

/// Calls `visit` with the hardware's type for float32, float16 or bfloat16, and says if it did.
template <typename Visit>
bool with_float_type(u32 type, const Visit& visit) {
  if (type == kFloat32) visit(float{});
  if (type == kFloat16) visit(__half{});
  if (type == kBFloat16) visit(__nv_bfloat16{});
  return type == kFloat32 || type == kFloat16 || type == kBFloat16;
}

/// Groups a walk's first dimension into packs, if it is a whole number of aligned packs. `widths`
/// are the operands' element sizes, with 0 for one that the walk does not address.
inline bool pack_walk(Walk& walk, u32 count, const std::array<u64, kMaxOperands>& widths) {
  if (walk.sizes[0] % count != 0) return false;
  for (u32 k = 0; k < kMaxOperands; ++k) {
    if (widths[k] == 0) continue;
    u64 positions = walk.offsets[k];
    for (u64 d = 1; d < walk.rank; ++d) positions |= walk.strides[k][d];
    if (walk.strides[k][0] != widths[k] || positions % std::min<u64>(16, count * widths[k]) != 0)
      return false;
  }
  walk.sizes[0] /= count;
  walk.count /= count;
  for (auto& strides : walk.strides) strides[0] *= count;
  return true;
}

/// Removes what follows the last whole pack of a one-dimensional walk, and returns it.
inline Walk split_tail(Walk& walk, u32 count) {
  Walk tail = walk;
  tail.count = tail.sizes[0] = walk.rank == 1 ? walk.count % count : 0;
  walk.count -= tail.count;
  walk.sizes[0] -= tail.count;
  for (u32 k = 0; k < kMaxOperands; ++k) tail.offsets[k] += walk.count * walk.strides[k][0];
  return tail;
}

}  // namespace tensorsmith::detail::cuda
