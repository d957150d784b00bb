#pragma once

// Promises that the iterations of the next loop do not depend on each other.
#if defined(__clang__)
#pragma clang diagnostic ignored "-Wpass-failed"
#define TENSORSMITH_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define TENSORSMITH_INDEPENDENT _Pragma("GCC ivdep")
#endif

namespace tensorsmith::detail::host {

#if defined(__x86_64__)
inline bool has_avx2() {
  // Every processor with AVX2 and FMA also has F16C.
  static const bool present = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  return present;
}

#define TENSORSMITH_AVX2 __attribute__((target("avx2,fma,f16c")))

// The loop is copied, so that no store can alias what it captures.
template <typename Loop>
TENSORSMITH_AVX2 __attribute__((flatten)) void run_with_avx2(const Loop& given) {
  const Loop loop = given;
  loop();
}

template <typename Loop>
__attribute__((target("avx512f,avx512dq,avx512bw,avx512vl,fma"), flatten)) void run_with_avx512(
    const Loop& given) {
  const Loop loop = given;
  loop();
}
#endif

/// Runs a loop that the compiler has vectorised for the widest instructions present. Arm needs no
/// choice, as NEON is always there.
template <typename Loop>
void vectorised(const Loop& given) {
#if defined(__x86_64__)
  if (has_avx2()) return run_with_avx2(given);
#endif
  const Loop loop = given;
  loop();
}

/// The same for a loop that arithmetic limits, where AVX-512 is worth a third copy.
template <typename Loop>
void widely_vectorised(const Loop& loop) {
#if defined(__x86_64__)
  static const bool present =
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw");
  if (present) return run_with_avx512(loop);
#endif
  vectorised(loop);
}

}  // namespace tensorsmith::detail::host
