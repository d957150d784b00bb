#include "io/transfer/job.h"

#include <algorithm>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <system_error>
#include <vector>

namespace tensorsmith::detail {

void Job::run(std::size_t tasks, std::size_t threads, const std::function<void()>& work) {
  tasks_ = tasks;
  next_ = 0;
  std::mutex mutex;
  std::condition_variable changed;
  std::exception_ptr failure;
  std::size_t returned = 0;
  const auto attempt = [&](const std::function<void()>& body) {
    try {
      body();
    } catch (const Stopped&) {
      return;
    } catch (...) {
      const std::lock_guard lock(mutex);
      if (!stopped_.exchange(true)) failure = std::current_exception();
    }
  };

  std::vector<std::thread> helpers;
  helpers.reserve(threads);
  while (helpers.size() + 1 < std::min(threads, tasks)) {
    try {
      helpers.emplace_back([&] {
        attempt(work);
        const std::lock_guard lock(mutex);
        ++returned;
        changed.notify_one();
      });
    } catch (const std::system_error&) {
      break;  // The threads that did start share the tasks.
    }
  }
  attempt(work);
  std::unique_lock lock(mutex);
  while (!changed.wait_for(lock, kReportInterval, [&] { return returned == helpers.size(); })) {
    lock.unlock();
    attempt([&] { advance(0); });
    lock.lock();
  }
  lock.unlock();
  for (std::thread& helper : helpers) helper.join();
  if (failure) std::rethrow_exception(failure);
}

std::optional<std::size_t> Job::next() {
  const std::size_t task = next_++;
  return task < tasks_ ? std::optional(task) : std::nullopt;
}

void Job::advance(std::uint64_t bytes) {
  const std::uint64_t done = done_ += bytes;
  if (stopped_) throw Stopped();
  if (!progress_ || std::this_thread::get_id() != caller_) return;
  const auto now = std::chrono::steady_clock::now();
  if (now - reported_ < kReportInterval) return;
  reported_ = now;
  progress_(done, total_);
}

void Job::finish() const {
  if (progress_) progress_(total_, total_);
}

}  // namespace tensorsmith::detail
