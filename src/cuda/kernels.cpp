#include "cuda/kernels.h"

#include <atomic>

namespace tensorsmith::detail::cuda {
namespace {

std::atomic<Launcher> current_launcher = launch_kernels;

// A walk holds addresses. Each becomes a real pointer, and an offset that keeps its alignment.
template <typename Args>
void run(cudaStream_t stream, Args args) {
  kernels::Operands operands{};
  for (std::uint32_t k = 0; k < kernels::kMaxOperands; ++k) {
    const std::uint64_t base = args.walk.offsets[k] & ~std::uint64_t{255};
    args.walk.offsets[k] -= base;
    operands.base[k] = flat_pointer(base);
  }
  current_launcher.load()(stream, operands, args);
}

}  // namespace

void fill(cudaStream_t stream, const kernels::FillArgs& args) { run(stream, args); }
void copy(cudaStream_t stream, const kernels::CopyArgs& args) { run(stream, args); }
void transpose(cudaStream_t stream, const kernels::TransposeArgs& args) { run(stream, args); }
void compute(cudaStream_t stream, const ComputeArgs& args) {
  std::visit([&](const auto& chosen) { run(stream, chosen); }, args);
}

void set_launcher(Launcher launcher) { current_launcher = launcher; }

}  // namespace tensorsmith::detail::cuda
