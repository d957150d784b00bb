#pragma once

#include "commands.h"
#include "graphs.h"

namespace tensorsmith::detail::metal {

/// Encodes a call into one stream through MPSGraph.
void run_graph(const Call& call, GraphCache& cache, Commands& commands);

}  // namespace tensorsmith::detail::metal
