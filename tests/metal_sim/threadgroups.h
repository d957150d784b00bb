// Runs a grid. Each thread runs alone up to its next barrier, in an order that changes from group
// to group, so a kernel that lacks a barrier reads poison.
#pragma once

#include <coroutine>
#include <cstddef>
#include <type_traits>
#include <vector>

#include "shader_registry.h"

namespace metal_sim {

/// A thread of a kernel that has barriers.
struct Thread {
  struct promise_type {
    Thread get_return_object() {
      return {std::coroutine_handle<promise_type>::from_promise(*this)};
    }
    std::suspend_never initial_suspend() { return {}; }
    std::suspend_always final_suspend() noexcept { return {}; }
    void return_void() {}
    void unhandled_exception() { violation("a kernel threw"); }
  };
  std::coroutine_handle<> state;
};

/// The running group's memory. Only the GPU's one thread touches it.
inline std::vector<std::byte>& threadgroup_memory() {
  static auto* const memory = new std::vector<std::byte>;
  return *memory;
}

template <typename Array>
Array& threadgroup_array() {
  require(sizeof(Array) <= 32768, "a kernel has more than 32 KiB of threadgroup memory");
  std::vector<std::byte>& memory = threadgroup_memory();
  if (memory.empty()) memory.assign(sizeof(Array), std::byte{0xff});  // a NaN in every format
  return *reinterpret_cast<Array*>(memory.data());
}

inline void run_past_barriers(std::vector<Thread>& threads) {
  for (;;) {
    std::size_t waiting = 0;
    for (const Thread& thread : threads) waiting += thread.state.done() ? 0 : 1;
    if (waiting == 0) break;
    require(waiting == threads.size(), "only some threads of a group reached a barrier");
    for (const Thread& thread : threads) thread.state.resume();
  }
  for (const Thread& thread : threads) thread.state.destroy();
  threads.clear();
}

/// `start(group, lane)` runs a thread to its end, or to its first barrier and returns it.
template <typename Start>
void run_grid(Grid grid, const Start& start) {
  std::vector<Thread> threads;
  for (std::uint32_t group = grid.groups; group-- > 0;) {
    threadgroup_memory().clear();
    for (std::uint32_t i = 0; i < grid.group_size; ++i) {
      const std::uint32_t lane = group % 2 == 0 ? i : grid.group_size - 1 - i;
      if constexpr (std::is_void_v<decltype(start(group, lane))>) {
        start(group, lane);
      } else {
        threads.push_back(start(group, lane));
      }
    }
    run_past_barriers(threads);
  }
}

}  // namespace metal_sim
