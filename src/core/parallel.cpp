#include "core/parallel.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <fstream>
#include <mutex>
#include <string>
#include <system_error>
#include <thread>

#include "core/checked.h"

namespace tensorsmith::detail {
namespace {

#ifdef __linux__
// The tightest CPU quota of this process's cgroup and its ancestors, in cores.
std::uint64_t cgroup_cores(std::uint64_t cores) {
  const auto apply = [&](std::int64_t quota, std::int64_t period) {
    if (quota > 0 && period > 0) cores = std::min(cores, ceil_div(quota, period));
  };
  std::string group;
  std::ifstream memberships("/proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    if (line.starts_with("0::/")) group = line.substr(3);
  }
  for (;; group.resize(group.rfind('/'))) {
    std::int64_t quota = 0;
    std::int64_t period = 0;
    std::ifstream("/sys/fs/cgroup" + group + "/cpu.max") >> quota >> period;
    apply(quota, period);
    if (group.empty()) break;
  }
  std::int64_t quota = 0;
  std::int64_t period = 0;
  std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_quota_us") >> quota;
  std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_period_us") >> period;
  apply(quota, period);
  return cores;
}
#endif

unsigned count_cores() {
  if (const char* setting = std::getenv("TENSORSMITH_NUM_THREADS")) {
    const long wanted = std::strtol(setting, nullptr, 10);
    if (wanted > 0) return static_cast<unsigned>(std::min(wanted, 1024L));
  }
  std::uint64_t cores = std::thread::hardware_concurrency();
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) cores = CPU_COUNT(&allowed);
  cores = cgroup_cores(cores);
#endif
  return static_cast<unsigned>(std::max<std::uint64_t>(cores, 1));
}

struct Job {
  const RangeBody& body;
  std::uint64_t count;
  std::uint64_t step;
  std::atomic<std::uint64_t> next = 0;
  std::atomic<unsigned> helpers = 0;
  std::atomic_flag failed = {};
  std::exception_ptr error = nullptr;

  void work() {
    try {
      for (std::uint64_t begin = 0; (begin = next.fetch_add(step)) < count;) {
        body(begin, std::min(count, begin + step));
      }
    } catch (...) {
      next = count;
      if (!failed.test_and_set()) error = std::current_exception();
    }
  }
};

// Helps one job at a time. A caller that finds it busy does its own work, so nesting is safe.
class Pool {
 public:
  void run(Job& job) {
    std::unique_lock lock(mutex_);
    const bool helped = job_ == nullptr;
    if (helped) {
      start_threads();
      job_ = &job;
      ++generation_;
      wake_.notify_all();
    }
    lock.unlock();
    job.work();
    if (!helped) return;
    lock.lock();
    job_ = nullptr;
    lock.unlock();
    spin_while([&] { return job.helpers > 0; });
    lock.lock();
    finished_.wait(lock, [&] { return job.helpers == 0; });
  }

 private:
  // Sleeping and waking cost more than a small job, and jobs tend to come in bursts.
  template <typename Condition>
  static void spin_while(const Condition& condition) {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(100);
    while (condition() && std::chrono::steady_clock::now() < deadline) {
    }
  }

  void start_threads() {
    try {
      for (; threads_ + 1 < usable_cores(); ++threads_) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch)
      // The threads that did start will do.
    }
  }

  [[noreturn]] void serve() {
    for (std::uint64_t seen = 0;;) {
      spin_while([&] { return generation_ == seen; });
      std::unique_lock lock(mutex_);
      wake_.wait(lock, [&] { return generation_ != seen; });
      seen = generation_;
      Job* job = job_;
      if (job == nullptr) continue;
      ++job->helpers;
      lock.unlock();
      job->work();
      lock.lock();
      if (--job->helpers == 0) finished_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable wake_;
  std::condition_variable finished_;
  Job* job_ = nullptr;
  std::atomic<std::uint64_t> generation_ = 0;
  unsigned threads_ = 0;
};

// A forked child has none of the threads, so it starts over.
Pool& pool() {
  static Pool* instance = [] {
    pthread_atfork(nullptr, nullptr, [] { new (&pool()) Pool; });
    return new Pool;
  }();
  return *instance;
}

}  // namespace

unsigned usable_cores() {
  static const unsigned cores = count_cores();
  return cores;
}

void run_on_pool(std::uint64_t count, std::uint64_t grain, const RangeBody& body) {
  // A few ranges for each thread even out a slow core.
  Job job{body, count, round_up(ceil_div(count, std::uint64_t{4} * usable_cores()), grain)};
  pool().run(job);
  if (job.error) std::rethrow_exception(job.error);
}

}  // namespace tensorsmith::detail
