#pragma once

namespace tensorsmith::detail::cpu {

#if defined(__x86_64__)
inline bool has_avx2() {
  // Every processor with AVX2 and FMA also has F16C.
  static const bool present = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  return present;
}

#define TENSORSMITH_AVX2 __attribute__((target("avx2,fma,f16c")))

template <typename Loop>
TENSORSMITH_AVX2 __attribute__((flatten)) void run_with_avx2(const Loop& loop) {
  loop();
}
#endif

/// Runs a loop that the compiler has vectorised for the widest instructions present. Arm needs no
/// choice, as NEON is always there.
template <typename Loop>
void vectorised(const Loop& loop) {
#if defined(__x86_64__)
  if (has_avx2()) return run_with_avx2(loop);
#endif
  loop();
}

}  // namespace tensorsmith::detail::cpu
