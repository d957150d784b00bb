// Hands work to the device's own library, such as cuBLAS or MPSGraph.
#pragma once

#include <vector>

#include "core/routines.h"
#include "tensorsmith/tensor.h"

namespace tensorsmith::detail {

/// A tensor of up to three dimensions.
Array array_of(const Tensor& tensor);
bool is_offered(Routine routine, const std::vector<Tensor>& inputs,
                const std::vector<Tensor>& outputs);
/// Queues the call if the device's library takes it, and says whether it did.
bool try_call(Routine routine, const std::vector<Tensor>& inputs,
              const std::vector<Tensor>& outputs);

}  // namespace tensorsmith::detail
