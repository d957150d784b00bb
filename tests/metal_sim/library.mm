// Compile options, libraries, functions and pipelines.
#include <string_view>

#include "metal_sim.h"
#include "objects.h"

using metal_sim::is_macos_at_least;
using metal_sim::require;

namespace {

std::atomic<long> libraries_compiled = 0;
std::atomic<long> functions_made = 0;

std::map<std::string_view, metal_sim::Kernels>& shaders() {
  static auto* const registered = new std::map<std::string_view, metal_sim::Kernels>;
  return *registered;
}

void require_macos_15() {
  require(is_macos_at_least(15), "a method of macOS 15 was used before it");
}

}  // namespace

@implementation MTLCompileOptions {
 @public
  bool _exactArithmetic;
  bool _exactFunctions;
}
- (BOOL)respondsToSelector:(SEL)selector {
  // The back end asks only about the methods of macOS 15.
  return is_macos_at_least(15) && [super respondsToSelector:selector];
}
- (void)setLanguageVersion:(MTLLanguageVersion)version {
  require(version <= MTLLanguageVersion3_0, "macOS 13 has no language version above 3.0");
}
- (void)setFastMathEnabled:(BOOL)enabled {
  _exactArithmetic = !enabled;
  _exactFunctions = !enabled && !is_macos_at_least(15);
}
- (void)setMathMode:(MTLMathMode)mode {
  require_macos_15();
  _exactArithmetic = mode == MTLMathModeSafe;
}
- (void)setMathFloatingPointFunctions:(MTLMathFloatingPointFunctions)functions {
  require_macos_15();
  _exactFunctions = functions == MTLMathFloatingPointFunctionsPrecise;
}
@end

@interface SimFunction : NSObject <MTLFunction> {
 @public
  metal_sim::Kernel kernel;
}
@end

@implementation SimFunction
@end

@interface SimLibrary : NSObject <MTLLibrary> {
 @public
  const metal_sim::Kernels* kernels;
}
@end

@implementation SimLibrary
- (id<MTLFunction>)newFunctionWithName:(NSString*)name {
  const auto found = kernels->find(name.UTF8String);
  if (found == kernels->end()) return nil;
  SimFunction* function = [SimFunction new];
  function->kernel = found->second;
  ++functions_made;
  return function;
}
@end

@implementation SimPipeline
- (NSUInteger)maxTotalThreadsPerThreadgroup {
  return kernel.largest_group;
}
@end

namespace metal_sim {

bool register_shader(const char* source, Kernels kernels) {
  return shaders().emplace(source, std::move(kernels)).second;
}

id<MTLLibrary> compile_library(NSString* source, MTLCompileOptions* options, NSError** error) {
  check_process();
  require(options != nil && options->_exactArithmetic && options->_exactFunctions,
          "a shader was compiled with fast math");
  const std::string_view text = source.UTF8String;
  if (text.find("#include \"") != std::string_view::npos) {
    if (error != nullptr) *error = make_error("program_source: fatal error: file not found");
    return nil;
  }
  const auto found = shaders().find(text);
  require(found != shaders().end(), "this source differs from every shader that was built");
  SimLibrary* library = [SimLibrary new];
  library->kernels = &found->second;
  ++libraries_compiled;
  return library;
}

id<MTLComputePipelineState> make_pipeline(id<MTLFunction> function) {
  require(function != nil, "a pipeline was made from a nil function");
  SimPipeline* pipeline = [SimPipeline new];
  pipeline->kernel = static_cast<SimFunction*>(function)->kernel;
  return pipeline;
}

}  // namespace metal_sim

long metal_sim_libraries_compiled() { return libraries_compiled; }

long metal_sim_kernels_unused() {
  long kernels = 0;
  for (const auto& shader : shaders()) kernels += std::ssize(shader.second);
  return kernels - functions_made;
}
