#include "pipelines.h"

#include "core/text.h"
#include "tensorsmith/error.h"

namespace tensorsmith::detail::metal {
namespace {

// Fast math is the default, and it loses NaNs, infinities and signed zeros.
MTLCompileOptions* exact_options() {
  MTLCompileOptions* options = [MTLCompileOptions new];
  options.languageVersion = MTLLanguageVersion3_0;
#if __MAC_OS_X_VERSION_MAX_ALLOWED >= 150000
  if (@available(macOS 15.0, *)) {
    if ([options respondsToSelector:@selector(setMathMode:)]) {
      options.mathMode = MTLMathModeSafe;
      options.mathFloatingPointFunctions = MTLMathFloatingPointFunctionsPrecise;
      return options;
    }
  }
#endif
#pragma clang diagnostic push
#pragma clang diagnostic ignored "-Wdeprecated-declarations"
  options.fastMathEnabled = NO;
#pragma clang diagnostic pop
  return options;
}

[[noreturn]] void throw_unbuilt(std::string_view what, std::string_view why) {
  throw Error(text("Metal could not build \"", what, "\": ", why,
                   "; please report this with the output of `tensorsmith doctor`"));
}

}  // namespace

std::string message_of(NSError* error) {
  const char* message = error.localizedDescription.UTF8String;
  return message != nullptr ? message : "Metal gave no reason";
}

id<MTLLibrary> Pipelines::library(std::string_view family) {
  id<MTLLibrary> library = libraries_[family];
  if (library != nil) return library;
  NSError* error = nil;
  library = [device_ newLibraryWithSource:[NSString stringWithUTF8String:shader_source(family)]
                                  options:exact_options()
                                    error:&error];
  if (library == nil) throw_unbuilt(family, message_of(error));
  libraries_[family] = library;
  return library;
}

id<MTLComputePipelineState> Pipelines::get(gpu::Kernel kernel) {
  id<MTLComputePipelineState> pipeline = pipelines_[kernel];
  if (pipeline != nil) return pipeline;
  const gpu::KernelName name = gpu::name_of(kernel);
  id<MTLFunction> function =
      [library(name.family) newFunctionWithName:[NSString stringWithUTF8String:name.function]];
  NSError* error = nil;
  if (function != nil)
    pipeline = [device_ newComputePipelineStateWithFunction:function error:&error];
  if (pipeline == nil) throw_unbuilt(name.function, message_of(error));
  // Metal would not run a larger group, and would not say so.
  if (pipeline.maxTotalThreadsPerThreadgroup < kernels::kGroupSize) {
    throw_unbuilt(name.function, "this GPU's threadgroups are too small for it");
  }
  pipelines_[kernel] = pipeline;
  return pipeline;
}

}  // namespace tensorsmith::detail::metal
