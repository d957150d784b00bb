#pragma once

#include <map>
#include <string_view>

namespace metal_on_cuda {

/// CUDA kernels, by the name that each has in its shader.
using Functions = std::map<std::string_view, const void*>;

bool add_functions(Functions more);

}  // namespace metal_on_cuda
