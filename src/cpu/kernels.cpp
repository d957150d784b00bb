#include "cpu/kernels.h"

#include <array>
#include <cstring>

#include "cpu/runs.h"
#include "host/cast.h"
#include "host/simd.h"

namespace tensorsmith::detail::cpu {
namespace {

using namespace host;

constexpr u64 kGrainBytes = 1 << 17;

// `out` and `size` are multiples of the element's width, so the pattern is always in phase.
void fill_range(u8* out, u64 size, const kernels::FillArgs& args) {
  const std::array<u64, 4> pattern = {args.pattern[0], args.pattern[1], args.pattern[0],
                                      args.pattern[1]};
  constexpr u64 kStep = sizeof pattern;
  if (size < kStep) {
    std::memcpy(out, pattern.data(), size);
    return;
  }
  vectorised([=] {
    using Vector = u64 __attribute__((vector_size(kStep)));
    const Vector value = {pattern[0], pattern[1], pattern[2], pattern[3]};
    u8* const last = out + size - kStep;
    std::memcpy(out, &value, kStep);
    for (u8* at = out + kStep - flat_address(out).offset % kStep; at < last; at += kStep) {
      std::memcpy(at, &value, kStep);
    }
    std::memcpy(last, &value, kStep);
  });
}

void cast_run(u8* out, u64 out_stride, const u8* in, u64 in_stride, const kernels::CopyArgs& args,
              u64 count) {
  const u64 out_width = kernels::width_of(args.to);
  const u64 in_width = kernels::width_of(args.from);
  if (out_stride == out_width && in_stride == in_width) {
    cast_dense(out, args.to, in, args.from, count);
    return;
  }
  constexpr u64 kBlock = 256;
  std::array<u64, kBlock> gathered;
  std::array<u64, kBlock> converted;
  for (u64 at = 0; at < count; at += kBlock) {
    const u64 size = std::min(kBlock, count - at);
    move_run(gathered.data(), in_width, in + at * in_stride, in_stride, in_width, size);
    cast_dense(converted.data(), args.to, gathered.data(), args.from, size);
    move_run(out + at * out_stride, out_stride, converted.data(), out_width, out_width, size);
  }
}

}  // namespace

void fill(const kernels::FillArgs& args) {
  const kernels::Walk& walk = args.walk;
  for_each_run<2>(walk, kGrainBytes / 16, [&](kernels::Position<2> position, u64 count) {
    const u64 run = position.at[0];
    if (walk.strides[1][0] != 0) {
      const u64 first = (run & ~u64{15}) + position.at[1];
      const u64 begin = std::max(first, run);
      const u64 end = std::min(first + 16 * count, run + args.run_bytes);
      if (begin < end) fill_range(flat_pointer(begin), end - begin, args);
    } else if (args.run_bytes == args.width) {
      move_run(flat_pointer(run), walk.strides[0][0], args.pattern, 0, args.width, count);
    } else {
      for (u64 i = 0; i < count; ++i) {
        fill_range(flat_pointer(run + i * walk.strides[0][0]), args.run_bytes, args);
      }
    }
  });
}

void copy(const kernels::CopyArgs& args) {
  const u64 out_stride = args.walk.strides[0][0];
  const u64 in_stride = args.walk.strides[1][0];
  for_each_run<2>(args.walk, kGrainBytes / args.width, [&](kernels::Position<2> position, u64 n) {
    u8* out = flat_pointer(position.at[0]);
    const u8* in = flat_pointer(position.at[1]);
    if (args.from == args.to) {
      move_run(out, out_stride, in, in_stride, args.width, n);
    } else {
      cast_run(out, out_stride, in, in_stride, args, n);
    }
  });
}

}  // namespace tensorsmith::detail::cpu
