// Makes the cuda device run the Metal shaders, in the Metal back end's dispatches.
#include <atomic>

#include "core/text.h"
#include "cuda/kernels.h"
#include "dispatch_limits.h"
#include "functions.h"
#include "tensorsmith/error.h"

namespace metal_on_cuda {
namespace {

using namespace tensorsmith::detail;

std::atomic<long> dispatches = 0;

Functions& functions() {
  static Functions all;
  return all;
}

bool needs_double(const gpu::Work& work) {
  const auto check = [](const auto& args) {
    if constexpr (requires { args.type; }) return args.type == kernels::kFloat64;
    return false;
  };
  return std::visit(check, work);
}

void launch_shaders(cudaStream_t stream, const kernels::Operands& operands, const gpu::Work& work) {
  // mps refuses float64 arithmetic, so no shader has any.
  if (needs_double(work)) return cuda::launch_kernels(stream, operands, work);
  gpu::plan(work, metal::kDispatchLimits, [&](const gpu::Dispatch& dispatch) {
    const char* name = gpu::name_of(dispatch.kernel).function;
    const auto& base = operands.base;
    // NOLINTNEXTLINE(bugprone-multi-level-implicit-pointer-conversion): CUDA takes their addresses.
    const void* parameters[] = {&base[0], &base[1], &base[2], &base[3], dispatch.args.data()};
    const cudaError_t status =
        cudaLaunchKernel(functions().at(name), {dispatch.groups}, {kernels::kGroupSize},
                         const_cast<void**>(parameters), 0, stream);
    if (status != cudaSuccess)
      throw tensorsmith::Error(text(name, ": ", cudaGetErrorString(status)));
    ++dispatches;
  });
}

}  // namespace

bool add_functions(Functions more) {
  functions().merge(more);
  return true;
}

}  // namespace metal_on_cuda

// C linkage, so that Python reaches them through ctypes.
extern "C" {

void metal_on_cuda_enable(bool enabled) {
  using namespace metal_on_cuda;
  cuda::set_launcher(enabled ? launch_shaders : cuda::launch_kernels);
}

long metal_on_cuda_dispatches() { return metal_on_cuda::dispatches; }
}
