#include <array>
#include <cstring>
#include <memory>
#include <utility>

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

#include "cpu/kernels.h"
#include "cpu/runs.h"

namespace tensorsmith::detail::cpu {
namespace {

// Transposes a square of one 16-byte vector a side, by interleaving rows log2(side) times.
template <typename Unit, std::size_t... Lane>
void transpose_square(u8* out, u64 out_stride, const u8* in, u64 in_stride,
                      std::index_sequence<Lane...> /*lanes*/) {
  constexpr std::size_t kSide = sizeof...(Lane);
  // NOLINTNEXTLINE(modernize-use-using): GCC drops the attribute from a dependent alias
  typedef Unit Vector __attribute__((vector_size(16)));
  Vector rows[kSide];
  (std::memcpy(&rows[Lane], in + Lane * in_stride, 16), ...);
  for (std::size_t round = 1; round < kSide; round *= 2) {
    Vector mixed[kSide];
    for (std::size_t i = 0; i < kSide / 2; ++i) {
      const Vector a = rows[i];
      const Vector b = rows[i + kSide / 2];
      mixed[2 * i] = __builtin_shufflevector(a, b, (Lane / 2 + Lane % 2 * kSide)...);
      mixed[2 * i + 1] = __builtin_shufflevector(a, b, ((Lane + kSide) / 2 + Lane % 2 * kSide)...);
    }
    ((rows[Lane] = mixed[Lane]), ...);
  }
  (std::memcpy(out + Lane * out_stride, &rows[Lane], 16), ...);
}

constexpr u64 kLargerThanCaches = 32 << 20;

// A streaming store does not first read the line that it replaces. Rows of a tile are too short for
// the processor to learn that by itself.
void write_row(u8* out, const u8* in, u64 size, [[maybe_unused]] bool streaming) {
#if defined(__x86_64__)
  if (streaming && (flat_address(out).offset | size) % 64 == 0) {
    for (u64 at = 0; at < size; at += 16) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(out + at),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(in + at)));
    }
    return;
  }
#endif
  std::memcpy(out, in, size);
}

void end_streaming() {
#if defined(__x86_64__)
  _mm_sfence();
#endif
}

// Goes through a scratch tile, so that both tensors are touched a whole row at a time whatever
// their strides do to the cache.
template <typename Unit>
void transpose_tile(const kernels::TransposeArgs& args, const kernels::Position<4>& tile,
                    u8* scratch, bool streaming) {
  constexpr u64 kSide = 16 / sizeof(Unit);
  constexpr u64 kPitch = kTileEdge * sizeof(Unit) + 64;
  const u64 columns = std::min<u64>(kTileEdge, args.columns - tile.at[2]);
  const u64 rows = std::min<u64>(kTileEdge, args.rows - tile.at[3]);
  const u64 in_stride = args.in_column_stride;
  const u8* in = flat_pointer(tile.at[1]);
  for (u64 column = 0; column < columns; column += kSide) {
    u64 row = 0;
    if (column + kSide <= columns) {
      for (; row + kSide <= rows; row += kSide) {
        const u8* square = in + column * in_stride + row * sizeof(Unit);
        __builtin_prefetch(square + (2 * kSide + row / kSide % kSide) * in_stride);
        transpose_square<Unit>(scratch + row * kPitch + column * sizeof(Unit), kPitch, square,
                               in_stride, std::make_index_sequence<kSide>());
      }
    }
    for (; row < rows; ++row) {
      for (u64 c = column; c < std::min(columns, column + kSide); ++c) {
        std::memcpy(scratch + row * kPitch + c * sizeof(Unit),
                    in + c * in_stride + row * sizeof(Unit), sizeof(Unit));
      }
    }
  }
  for (u64 row = 0; row < rows; ++row) {
    write_row(flat_pointer(tile.at[0] + row * args.out_row_stride), scratch + row * kPitch,
              columns * sizeof(Unit), streaming);
  }
}

}  // namespace

void transpose(const kernels::TransposeArgs& args) {
  const u64 tile_items =
      std::min<u64>(args.columns, kTileEdge) * std::min<u64>(args.rows, kTileEdge);
  const bool streaming = args.walk.count * tile_items * args.width >= kLargerThanCaches;
  parallel_for(args.walk.count, 1 + (1 << 15) / tile_items, [&](u64 begin, u64 end) {
    const std::unique_ptr<u8[]> scratch(new u8[kTileEdge * (kTileEdge * args.width + 64)]);
    with_width(args.width, [&]<typename Unit>(Unit) {
      if constexpr (sizeof(Unit) <= 8) {
        for (u64 item = begin; item < end; ++item) {
          transpose_tile<Unit>(args, kernels::locate<4>(args.walk, item), scratch.get(), streaming);
        }
      }
    });
    end_streaming();
  });
}

}  // namespace tensorsmith::detail::cpu
