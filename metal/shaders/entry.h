// Makes a kernel function of each kind of struct in kernels/grid.h.
#pragma once

#include "kernels/list.h"

// One buffer may be bound at several indices, which Metal takes not to overlap. So no kernel may
// read through one argument what it has written through another. The attribute, which is
// kGroupSize, makes the compiler leave registers for a whole group.
// clang-format off
#define TS_ENTRY(name)                                                    \
  [[kernel, max_total_threads_per_threadgroup(256)]] void name(           \
      device u8* out [[buffer(0)]], device u8* a [[buffer(1)]],           \
      device u8* b [[buffer(2)]], device u8* c [[buffer(3)]],             \
      constant name##_body::Args& args [[buffer(4)]],                     \
      uint group [[threadgroup_position_in_grid]],                        \
      uint lane [[thread_position_in_threadgroup]])

#define TS_ALONE_ENTRY(name, ...)                                         \
  using name##_body = __VA_ARGS__;                                        \
  TS_ENTRY(name) {                                                        \
    const Operands operands = {{out, a, b, c}};                           \
    run_alone<name##_body>(operands, args, group, lane);                  \
  }

#define TS_TEAM_ENTRY(name, ...)                                          \
  using name##_body = __VA_ARGS__;                                        \
  TS_ENTRY(name) {                                                        \
    threadgroup name##_body::Shared shared[name##_body::kSharedCount];    \
    const Operands operands = {{out, a, b, c}};                           \
    const Member member =                                                 \
        member_of(args.walk, name##_body::team(args), group, lane);       \
    name##_body::gather(operands, args, member, shared);                  \
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);        \
    name##_body::finish(operands, args, member, shared);                  \
  }
// clang-format on
