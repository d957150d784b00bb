// Decodes long runs of a row at a time, so that the compiler can vectorise the shared code.
#include "kernels/decode.h"

#include "core/checked.h"
#include "core/parallel.h"
#include "cpu/kernels.h"
#include "host/cast.h"
#include "host/simd.h"

namespace tensorsmith::detail::cpu {

namespace {

// The one NaN that decoding gives rounds as a number does, which makes this twice as fast as a
// cast.
void round_to_bfloat16(std::uint16_t* __restrict out, const float* __restrict values,
                       std::uint32_t count) {
  for (std::uint32_t i = 0; i < count; ++i) {
    const std::uint32_t bits = kernels::bits_of(values[i]);
    out[i] = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  }
}

}  // namespace

void decode(const kernels::DecodeArgs& args) {
  using namespace kernels;
  constexpr u32 kRun = 1024;
  constexpr u64 kValuesPerTask = 1 << 20;
  const u64 lines = args.walk.count / ceil_div(args.columns, kStrip);
  const u64 runs = ceil_div(args.columns, kRun);
  const u8* fields = flat_pointer(args.walk.offsets[2]);
  const u64 width = width_of(args.type);

  parallel_for(
      lines * runs, kValuesPerTask / std::min(args.columns, kRun), [&](u64 begin, u64 end) {
        alignas(64) float values[kRun];
        u32 peak = 0;
        for (u64 run = begin; run < end; ++run) {
          const u64 line = run / runs;
          const u32 column = run % runs * kRun;
          const u32 count = std::min(kRun, args.columns - column);
          u8* out = flat_pointer(args.walk.offsets[0] + (line * args.columns + column) * width);
          host::widely_vectorised([&] {
            const Spot at = spot_in(args, line, column);
            peak = std::max(peak, decode_run<kRun>(fields, args, at, count, values));
            if (args.type == kBFloat16)
              round_to_bfloat16(reinterpret_cast<u16*>(out), values, count);
          });
          if (args.type != kBFloat16) host::cast_dense(out, args.type, values, kFloat32, count);
        }
        for (u32 sight = 0; sight < kSightCount; ++sight) {
          // Xcode 15 has no std::atomic_ref.
          if (is_seen(args, sight, peak))
            __atomic_store_n(&flat_pointer<u8>(args.walk.offsets[1])[sight], 1, __ATOMIC_RELAXED);
        }
      });
}

}  // namespace tensorsmith::detail::cpu
