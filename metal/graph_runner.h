#pragma once

#include <vector>

#include "commands.h"
#include "graphs.h"

namespace tensorsmith::detail::metal {

/// Encodes calls into one stream through MPSGraph.
class GraphRunner {
 public:
  GraphRunner(id<MTLDevice> device, GraphCache& cache, Commands& commands)
      : device_(device), cache_(cache), commands_(commands) {}

  void run(const Call& call);

 private:
  class Placeholder;
  id<MTLBuffer> scratch(std::size_t slot, std::uint64_t size);

  id<MTLDevice> device_;
  GraphCache& cache_;
  Commands& commands_;
  // Only this stream's GPU work touches them, in order, so each call can take them again.
  std::vector<id<MTLBuffer>> scratch_;
};

}  // namespace tensorsmith::detail::metal
