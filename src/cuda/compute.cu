// Arithmetic kernels.
#include "cuda/launch.cuh"

namespace tensorsmith::detail::cuda {
namespace {

template <typename Args>
struct Items {
  Operands operands;
  Args args;
  __device__ void operator()(u64 item) const { run_item(operands, args, item); }
};

// Dense floats, 16 bytes of each operand per thread.
template <typename T, u32 Op>
struct MapPacks {
  static constexpr u32 kCount = 16 / sizeof(T);
  static constexpr u32 kInputs = Op >= kAbs ? 1 : (Op == kAdd || Op == kClamp ? 3 : 2);
  using Packed = Pack<T, kCount>;
  Operands operands;
  MapArgs args;

  __device__ void operator()(u64 item) const {
    const Position<kInputs + 1> position = locate_pack<kInputs + 1>(args.walk, item);
    float inputs[3][kCount] = {};
    for (u32 k = 1; k <= kInputs; ++k) {
      if (kInputs > 1 && args.types[k] == kImmediate) {
        for (float& input : inputs[k - 1]) input = immediate<float>(args, k);
      } else {
        const Packed pack = *reinterpret_cast<const Packed*>(operands.base[k] + position.at[k]);
        for (u32 i = 0; i < kCount; ++i) inputs[k - 1][i] = static_cast<float>(pack.at[i]);
      }
    }
    Packed result;
    for (u32 i = 0; i < kCount; ++i)
      result.at[i] = static_cast<T>(of(inputs[0][i], inputs[1][i], inputs[2][i]));
    *reinterpret_cast<Packed*>(operands.base[0] + position.at[0]) = result;
  }

  // The error of the hardware's approximations is far below a 16-bit float's rounding.
  static __device__ float of(float a, float b, float c) {
    if constexpr (sizeof(T) == 2 && Op == kExp) return __expf(a);
    if constexpr (sizeof(T) == 2 && Op == kSigmoid) return __fdividef(1, 1 + __expf(-a));
    if constexpr (std::is_same_v<T, __nv_bfloat16> && Op == kLog) return __logf(a);
    return apply<LibraryMath>(Op, a, b, c);
  }
};

// Leaves in the walk what it could not do.
template <typename T, u32 Op>
void map_packs(cudaStream_t stream, const Operands& operands, MapArgs& args) {
  if (args.op != Op || (MapPacks<T, Op>::kInputs == 1 && args.types[1] == kImmediate)) return;
  std::array<u64, kMaxOperands> widths{};
  for (u32 k = 0; k < kMaxOperands; ++k) widths[k] = args.types[k] == kImmediate ? 0 : sizeof(T);
  MapPacks<T, Op> body{operands, args};
  const Walk tail = split_tail(body.args.walk, body.kCount);
  if (!pack_walk(body.args.walk, body.kCount, widths)) return;
  launch(stream, body.args.walk.count, body);
  args.walk = tail;
}

template <u32... Ops>
void map_packs(cudaStream_t stream, const Operands& operands, MapArgs& args) {
  with_float_type(args.type,
                  [&]<typename T>(T) { (map_packs<T, Ops>(stream, operands, args), ...); });
}

}  // namespace

void compute(cudaStream_t stream, const ComputeArgs& args) {
  std::visit(
      [&]<typename Args>(Args local) {
        Operands operands{};
        for (u32 k = 0; k < kMaxOperands; ++k) operands.base[k] = rebase(local.walk, k);
        if constexpr (std::is_same_v<Args, MapArgs>) {
          map_packs<kAdd, kMul, kDiv, kMaximum, kMinimum, kClamp, kAbs, kExp, kLog, kSqrt, kSigmoid,
                    kTanh>(stream, operands, local);
        }
        launch(stream, local.walk.count, Items<Args>{operands, local});
      },
      args);
}

}  // namespace tensorsmith::detail::cuda
