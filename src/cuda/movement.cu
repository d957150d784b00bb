// Fills, copies, casts and transposes.
#include <type_traits>

#include "cuda/launch.cuh"

namespace tensorsmith::detail::cuda {
namespace {

struct Fill {
  u8* out;
  FillArgs args;
  __device__ void operator()(u64 item) const { fill_item(out, args, item); }
};

template <u32 Width>
struct Move {
  u8* out;
  const u8* in;
  Walk walk;
  __device__ void operator()(u64 item) const { move_item(out, in, walk, Width, item); }
};

struct Cast {
  u8* out;
  const u8* in;
  CopyArgs args;
  __device__ void operator()(u64 item) const {
    cast_item(out, in, args.walk, args.from, args.to, item);
  }
};

constexpr u32 kCastPack = 8;

// The hardware's conversions round as the shared code does, but give other NaNs.
template <typename To, typename From>
struct CastPacks {
  u8* out;
  const u8* in;
  CopyArgs args;
  __device__ void operator()(u64 item) const {
    const Position<2> position = locate_pack<2>(args.walk, item);
    const auto from = *reinterpret_cast<const Pack<From, kCastPack>*>(in + position.at[1]);
    Pack<To, kCastPack> to;
    for (u32 i = 0; i < kCastPack; ++i) {
      const float value = static_cast<float>(from.at[i]);
      to.at[i] = static_cast<To>(value);
      if (value != value) to.at[i] = exact(from.at[i]);
    }
    *reinterpret_cast<Pack<To, kCastPack>*>(out + position.at[0]) = to;
  }
  __device__ To exact(From value) const {
    u32 bits = 0;
    memcpy(&bits, &value, sizeof value);
    if (args.from != kFloat32)
      bits = widen_float(bits, args.from == kFloat16 ? kFloat16 : kBFloat16);
    if (args.to != kFloat32) bits = narrow_float(bits, args.to == kFloat16 ? kFloat16 : kBFloat16);
    To result;
    memcpy(static_cast<void*>(&result), &bits, sizeof result);
    return result;
  }
};

template <typename Visit>
void with_unit(u64 width, const Visit& visit) {
  if (width == 1) return visit(u8{});
  if (width == 2) return visit(u16{});
  if (width == 4) return visit(u32{});
  visit(u64{});
}

// One block moves a tile through shared memory, so that both its reads and its writes are dense.
template <typename Unit>
__global__ void __launch_bounds__(kBlock)
    transpose_tiles(u8* out, const u8* in, const __grid_constant__ TransposeArgs args, u64 first) {
  constexpr u32 kLines = kBlock / kTileEdge;
  constexpr u32 kPadding = sizeof(Unit) < 4 ? 4 / sizeof(Unit) : 1;  // avoids bank conflicts
  __shared__ Unit tile[kTileEdge][kTileEdge + kPadding];
  const Position<4> origin = locate<4>(args.walk, first + blockIdx.x);
  const u32 columns = u32(min(args.columns - origin.at[2], u64{kTileEdge}));
  const u32 rows = u32(min(args.rows - origin.at[3], u64{kTileEdge}));
  const u32 along = threadIdx.x % kTileEdge;
  const u32 line = threadIdx.x / kTileEdge;

  Unit held[kTileEdge / kLines];
  in += origin.at[1] + along * sizeof(Unit) + line * args.in_column_stride;
#pragma unroll
  for (u32 i = 0; i < kTileEdge / kLines; ++i, in += kLines * args.in_column_stride) {
    held[i] = along < rows && line + i * kLines < columns ? *reinterpret_cast<const Unit*>(in) : 0;
  }
#pragma unroll
  for (u32 i = 0; i < kTileEdge / kLines; ++i) tile[line + i * kLines][along] = held[i];
  __syncthreads();
  out += origin.at[0] + along * sizeof(Unit) + line * args.out_row_stride;
#pragma unroll
  for (u32 row = line; row < kTileEdge; row += kLines, out += kLines * args.out_row_stride) {
    if (along < columns && row < rows) *reinterpret_cast<Unit*>(out) = tile[along][row];
  }
}

void cast(cudaStream_t stream, u8* out, const u8* in, CopyArgs args) {
  with_float_type(args.to, [&]<typename To>(To) {
    with_float_type(args.from, [&]<typename From>(From) {
      if constexpr (!std::is_same_v<To, From>) {
        CopyArgs packed = args;
        const Walk tail = split_tail(packed.walk, kCastPack);
        if (!pack_walk(packed.walk, kCastPack, {sizeof(To), sizeof(From)})) return;
        launch(stream, packed.walk.count, CastPacks<To, From>{out, in, packed});
        args.walk = tail;
      }
    });
  });
  launch(stream, args.walk.count, Cast{out, in, args});
}

}  // namespace

void fill(cudaStream_t stream, const FillArgs& args) {
  Fill body{nullptr, args};
  body.out = rebase(body.args.walk, 0);
  launch<4>(stream, args.walk.count, body);
}

void copy(cudaStream_t stream, const CopyArgs& args) {
  CopyArgs local = args;
  u8* out = rebase(local.walk, 0);
  const u8* in = rebase(local.walk, 1);
  if (args.from != args.to) return cast(stream, out, in, local);
  if (args.width == 16) return launch(stream, args.walk.count, Move<16>{out, in, local.walk});
  with_unit(args.width, [&]<typename Unit>(Unit) {
    launch<4>(stream, args.walk.count, Move<sizeof(Unit)>{out, in, local.walk});
  });
}

void transpose(cudaStream_t stream, const TransposeArgs& args) {
  TransposeArgs local = args;
  u8* out = rebase(local.walk, 0);
  const u8* in = rebase(local.walk, 1);
  with_unit(args.width, [&]<typename Unit>(Unit) {
    for (u64 first = 0; first < args.walk.count; first += kMostBlocks) {
      const auto blocks = static_cast<u32>(std::min(kMostBlocks, args.walk.count - first));
      transpose_tiles<Unit><<<blocks, kBlock, 0, stream>>>(out, in, local, first);
    }
  });
}

}  // namespace tensorsmith::detail::cuda
