#pragma once

#include <atomic>
#include <cstdio>
#include <cstdlib>

namespace metal_sim {

/// Ends the process, as Metal's validation layer does.
[[noreturn]] inline void violation(const char* rule, const char* detail = "") {
  std::fprintf(stderr, "metal_sim: %s%s\n", rule, detail);
  std::abort();
}

inline void require(bool holds, const char* rule) {
  if (!holds) violation(rule);
}

}  // namespace metal_sim
