#pragma once

#import <Metal/Metal.h>

#include <map>
#include <string>
#include <string_view>

namespace tensorsmith::detail::metal {

/// A kernel function, and the file of metal/shaders that holds it.
struct Kernel {
  std::string_view family;
  const char* name;
};

/// Every kernel takes its operands from index 0 on, and then these two.
inline constexpr NSUInteger kArgsIndex = 4;
inline constexpr NSUInteger kFirstItemIndex = 5;

/// A family's source with its headers pasted in. cmake/EmbedShaders.cmake generates this.
const char* shader_source(std::string_view family);

std::string message_of(NSError* error);

/// Compiles each family on its first use. Called under the device's lock.
class Pipelines {
 public:
  explicit Pipelines(id<MTLDevice> device) : device_(device) {}
  id<MTLComputePipelineState> get(const Kernel& kernel);

 private:
  id<MTLLibrary> library(std::string_view family);

  id<MTLDevice> device_;
  std::map<std::string_view, id<MTLLibrary>> libraries_;
  std::map<std::string_view, id<MTLComputePipelineState>> pipelines_;
};

}  // namespace tensorsmith::detail::metal
