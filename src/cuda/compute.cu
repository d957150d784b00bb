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

// Dense floats, 16 bytes of each operand per thread. Only operations that memory limits come here.
template <typename T>
struct MapPacks {
  static constexpr u32 kCount = 16 / sizeof(T);
  Operands operands;
  MapArgs args;

  __device__ void operator()(u64 item) const {
    const Position<4> position = locate<4>(args.walk, item);
    Pack<T, kCount> packs[3];
    for (u32 k = 1; k < 4; ++k) {
      if (args.types[k] == kImmediate) continue;
      packs[k - 1] = *reinterpret_cast<const Pack<T, kCount>*>(operands.base[k] + position.at[k]);
    }
    *reinterpret_cast<Pack<T, kCount>*>(operands.base[0] + position.at[0]) =
        choose<kAdd, kMul, kDiv, kMaximum, kMinimum, kClamp, kAbs, kExp, kLog, kSqrt, kSigmoid, kTanh>(packs);
  }

  template <u32 Op, u32... Others>
  __device__ Pack<T, kCount> choose(const Pack<T, kCount>* packs) const {
    if constexpr (sizeof...(Others) > 0) {
      if (args.op != Op) return choose<Others...>(packs);
    }
    Pack<T, kCount> result;
    for (u32 i = 0; i < kCount; ++i) {
      const auto input = [&](u32 k) {
        return args.types[k] == kImmediate ? immediate<float>(args, k)
                                           : static_cast<float>(packs[k - 1].at[i]);
      };
      result.at[i] = static_cast<T>(apply<LibraryMath>(Op, input(1), input(2), input(3)));
    }
    return result;
  }

  static bool handles(u32 op) {
    return op <= kDiv || (op >= kMaximum && op <= kClamp) || op >= kAbs;
  }
};

// Leaves in the walk what it could not do.
void map_packs(cudaStream_t stream, const Operands& operands, MapArgs& args) {
  with_float_type(args.type, [&]<typename T>(T) {
    if (!MapPacks<T>::handles(args.op)) return;
    std::array<u64, kMaxOperands> widths{};
    for (u32 k = 0; k < kMaxOperands; ++k) widths[k] = args.types[k] == kImmediate ? 0 : sizeof(T);
    MapPacks<T> body{operands, args};
    const Walk tail = split_tail(body.args.walk, body.kCount);
    if (!pack_walk(body.args.walk, body.kCount, widths)) return;
    launch(stream, body.args.walk.count, body);
    args.walk = tail;
  });
}

}  // namespace

void compute(cudaStream_t stream, const ComputeArgs& args) {
  std::visit(
      [&]<typename Args>(Args local) {
        Operands operands{};
        for (u32 k = 0; k < kMaxOperands; ++k) operands.base[k] = rebase(local.walk, k);
        if constexpr (std::is_same_v<Args, MapArgs>) map_packs(stream, operands, local);
        launch(stream, local.walk.count, Items<Args>{operands, local});
      },
      args);
}

}  // namespace tensorsmith::detail::cuda
