#pragma once

#include <condition_variable>
#include <deque>
#include <list>
#include <mutex>

#include "objects.h"

namespace metal_sim {

/// Runs command buffers on a thread of its own, and only once something depends on them, so a
/// missing wait reads poison.
class Gpu {
 public:
  static Gpu& instance();

  void commit(SimCommandBuffer* buffer);
  void start(SimCommandBuffer* buffer);
  void finish(SimCommandBuffer* buffer);
  /// Finishes the oldest committed buffer of a queue, or of any for nil. False if there is none.
  bool finish_oldest(SimQueue* queue);

 private:
  Gpu();
  void serve();
  void run(SimCommandBuffer* buffer);
  void run_command(const Command& command);
  template <typename Predicate>
  SimCommandBuffer* oldest(const Predicate& predicate);

  std::mutex mutex_;
  std::condition_variable changed_;
  std::list<SimCommandBuffer*> committed_;
  std::deque<SimCommandBuffer*> demanded_;
  bool busy_ = false;
};

}  // namespace metal_sim
