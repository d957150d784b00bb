#include "tensorsmith/stream.h"

#include <stdexcept>

#include "core/runtime.h"
#include "core/text.h"
#include "tensorsmith/error.h"

namespace tensorsmith {

using detail::Runtime;
using detail::Scheduler;

namespace {

Scheduler& scheduler_of(Device device) { return Runtime::of(device).scheduler; }

}  // namespace

Stream::Stream(Device device)
    : Stream(device, 1 + Runtime::of(device).streams_taken++ % (Scheduler::kStreamCount - 1)) {}

Stream Stream::current(Device device) { return {device, Runtime::of(device).current_stream()}; }

Stream Stream::default_stream(Device device) { return {Runtime::of(device).device, 0}; }

void Stream::make_current() const { Runtime::of(device_).current_stream() = id_; }

bool Stream::query() const {
  Scheduler& scheduler = scheduler_of(device_);
  return scheduler.query(scheduler.tail(id_));
}

void Stream::synchronize() const {
  Scheduler& scheduler = scheduler_of(device_);
  scheduler.wait(scheduler.tail(id_));
}

void Stream::wait_event(const Event& event) const {
  if (event.marker_ && event.device_ == device_) {
    scheduler_of(device_).follow(id_, event.marker_->use);
  } else {
    event.synchronize();
  }
}

void Stream::wait_stream(const Stream& other) const {
  if (other.device_ == device_) {
    Scheduler& scheduler = scheduler_of(device_);
    scheduler.follow(id_, scheduler.tail(other.id_));
  } else {
    other.synchronize();
  }
}

void Event::record(const Stream& stream) {
  marker_ =
      std::make_shared<detail::Marker>(scheduler_of(stream.device()).mark(stream.id(), timed_));
  device_ = stream.device();
}

bool Event::query() const { return !marker_ || scheduler_of(device_).query(marker_->use); }

void Event::synchronize() const {
  if (marker_) scheduler_of(device_).wait(marker_->use);
}

double Event::elapsed_time(const Event& end) const {
  if (!timed_ || !end.timed_) {
    throw std::invalid_argument("elapsed_time: create both events with enable_timing=True");
  }
  if (!marker_ || !end.marker_) throw std::invalid_argument("elapsed_time: record both events");
  if (device_ != end.device_) {
    throw DeviceMismatchError(detail::text("elapsed_time: end_event is on ", end.device_,
                                           " but this event is on ", device_,
                                           "; record both on one device"));
  }
  synchronize();
  end.synchronize();
  return 1000 * end.marker_->fence->seconds_since(*marker_->fence);
}

}  // namespace tensorsmith
