#pragma once

#import <Metal/Metal.h>

#include <map>
#include <string>
#include <string_view>

#include "gpu/plan.h"

namespace tensorsmith::detail::metal {

/// Every kernel takes its operands from index 0 on, and then its arguments.
inline constexpr NSUInteger kArgsIndex = kernels::kMaxOperands;

/// A family's source with its headers pasted in. cmake/EmbedShaders.cmake generates this.
const char* shader_source(std::string_view family);

std::string message_of(NSError* error);

/// Compiles each family on its first use. Called under the device's lock.
class Pipelines {
 public:
  explicit Pipelines(id<MTLDevice> device) : device_(device) {}
  id<MTLComputePipelineState> get(gpu::Kernel kernel);

 private:
  id<MTLLibrary> library(std::string_view family);

  id<MTLDevice> device_;
  std::map<std::string_view, id<MTLLibrary>> libraries_;
  std::map<gpu::Kernel, id<MTLComputePipelineState>> pipelines_;
};

}  // namespace tensorsmith::detail::metal
