#pragma once

#include <exception>

namespace tensorsmith::detail::metal {

/// Runs `body` in an autorelease pool. An exception that left the pool would skip its draining.
template <typename Body>
void pooled(const Body& body) {
  std::exception_ptr failure;
  @autoreleasepool {
    try {
      body();
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace tensorsmith::detail::metal
