#pragma once

#include <cstdint>
#include <functional>

namespace tensorsmith::detail {

/// The cores that this process may use: its affinity mask, capped by its cgroup's quota, or
/// TENSORSMITH_NUM_THREADS.
unsigned usable_cores();

using RangeBody = std::function<void(std::uint64_t begin, std::uint64_t end)>;
void run_on_pool(std::uint64_t count, std::uint64_t grain, const RangeBody& body);

/// Covers [0, count) with calls to `body`, on several threads if there is more than `grain` to do.
/// Ranges begin at multiples of `grain`. The first exception is rethrown once all calls return.
template <typename Body>
void parallel_for(std::uint64_t count, std::uint64_t grain, const Body& body) {
  if (count > grain) {
    run_on_pool(count, grain, std::cref(body));
  } else if (count > 0) {
    body(0, count);
  }
}

}  // namespace tensorsmith::detail
