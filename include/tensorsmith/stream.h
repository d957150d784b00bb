#pragma once

#include <cstdint>
#include <memory>

#include "tensorsmith/device.h"

namespace tensorsmith {

namespace detail {
struct Marker;
}
class Event;

/// An in-order line of work on one device. Work on a storage is ordered across streams
/// automatically; explicit waits are for ordering anything else.
class Stream {
 public:
  /// Takes the next stream of the device's pool of 32, which is shared round-robin.
  explicit Stream(Device device);

  /// The stream that this thread's operations on `device` go to.
  static Stream current(Device device);
  /// The stream that every thread starts with.
  static Stream default_stream(Device device);
  /// Sends this thread's later operations on the device to this stream.
  void make_current() const;

  Device device() const { return device_; }
  /// 0 for the default stream.
  std::uint32_t id() const { return id_; }

  /// Whether all work so far has finished. Never blocks.
  bool query() const;
  /// Waits for all work so far, and throws Error if any of it failed.
  void synchronize() const;
  /// Holds later work back until the event has happened.
  void wait_event(const Event& event) const;
  /// Holds later work back until all that `other` has been given so far is done.
  void wait_stream(const Stream& other) const;

  bool operator==(const Stream&) const = default;

 private:
  Stream(Device device, std::uint32_t id) : device_(device), id_(id) {}

  Device device_;
  std::uint32_t id_;
};

/// Makes a stream current for a scope.
class StreamGuard {
 public:
  explicit StreamGuard(const Stream& stream) : previous_(Stream::current(stream.device())) {
    stream.make_current();
  }
  ~StreamGuard() { previous_.make_current(); }
  StreamGuard(const StreamGuard&) = delete;
  StreamGuard& operator=(const StreamGuard&) = delete;

 private:
  Stream previous_;
};

/// A point in a stream. One that was never recorded counts as having happened.
class Event {
 public:
  explicit Event(bool enable_timing = false) : timed_(enable_timing) {}

  void record(const Stream& stream);
  bool query() const;
  void synchronize() const;
  /// Milliseconds from this event to `end`, waiting for both. Both need `enable_timing`.
  double elapsed_time(const Event& end) const;

 private:
  friend class Stream;

  bool timed_;
  Device device_;
  std::shared_ptr<const detail::Marker> marker_;
};

}  // namespace tensorsmith
