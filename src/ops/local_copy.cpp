#include "ops/local_copy.h"

#include <algorithm>
#include <array>

#include "core/checked.h"
#include "core/dtypes.h"
#include "core/memory.h"
#include "core/traversal.h"
#include "ops/byte_ranges.h"

namespace tensorsmith::detail {
namespace {

using Axis = Traversal::Axis;

// Below this, most of a tile would be empty.
constexpr std::uint64_t kShortestTiledSide = 8;

class CopyPlanner {
 public:
  CopyPlanner(const Tensor& out, const Tensor& in, const Traits& traits)
      : out_(address_of(out)),
        in_(address_of(in)),
        traits_(traits),
        traversal_(std::array{&out, &in}),
        args_{{},
              kernel_type(in.dtype()),
              kernel_type(out.dtype()),
              static_cast<std::uint64_t>(itemsize(out.dtype()))} {}

  /// Returns whether a byte copy served.
  bool encode(Queue& queue) {
    if (args_.from == args_.to) {
      if (encode_bytes(queue)) return true;
      if (encode_tiles(queue)) return false;
      widen();
    }
    traversal_.for_each_walk([&](const kernels::Walk& walk) {
      args_.walk = walk;
      queue.copy(out_.buffer, in_.buffer, args_);
    });
    return false;
  }

 private:
  bool is_dense(const Axis& axis) const {
    return axis.strides[0] == args_.width && axis.strides[1] == args_.width;
  }

  bool encode_bytes(Queue& queue) const {
    const auto& axes = traversal_.axes;
    if (axes.size() > 1 || (axes.size() == 1 && !is_dense(axes[0]))) return false;
    const std::uint64_t total = args_.width * (axes.empty() ? 1 : axes[0].size);
    if ((out_.offset | in_.offset | total) % traits_.byte_alignment != 0) return false;
    for_each_byte_range(total, [&](std::uint64_t at, std::uint64_t size) {
      queue.copy_bytes(out_ + at, in_ + at, size);
    });
    return true;
  }

  bool encode_tiles(Queue& queue) {
    auto& axes = traversal_.axes;
    const std::uint64_t width = args_.width;
    if (axes.size() < 2 || width > 8 || axes[0].strides[0] != width) return false;
    const auto found = std::find_if(axes.begin() + 1, axes.end(),
                                    [&](const Axis& axis) { return axis.strides[1] == width; });
    if (found == axes.end() || axes[0].strides[1] <= width ||
        std::min(axes[0].size, found->size) < kShortestTiledSide) {
      return false;
    }
    std::rotate(axes.begin() + 1, found, found + 1);
    const Axis columns = axes[0];
    const Axis rows = axes[1];
    kernels::TransposeArgs args{{},   columns.size, rows.size, rows.strides[0], columns.strides[1],
                                width};
    const std::uint64_t edge = traits_.tile_edge;
    axes[0] = {ceil_div(columns.size, edge), {edge * width, edge * columns.strides[1], edge, 0}};
    axes[1] = {ceil_div(rows.size, edge), {edge * rows.strides[0], edge * width, 0, edge}};
    traversal_.for_each_walk([&](const kernels::Walk& walk) {
      args.walk = walk;
      queue.transpose(out_.buffer, in_.buffer, args);
    });
    return true;
  }

  // Moves dense runs in the widest units that their lengths and positions allow.
  void widen() {
    auto& axes = traversal_.axes;
    if (axes.empty() || !is_dense(axes[0])) return;
    const std::uint64_t run = axes[0].size * args_.width;
    args_.width = std::min(traversal_.alignment(1), run & (0 - run));
    axes[0] = {run / args_.width, {args_.width, args_.width}};
    if (axes[0].size == 1) axes.erase(axes.begin());
  }

  Address out_;
  Address in_;
  const Traits& traits_;
  Traversal traversal_;
  kernels::CopyArgs args_;
};

// Kernels know only real types.
void cast_complex(const Tensor& out, const Tensor& in) {
  if (out.dtype() == DType::Bool) {
    // Two adjacent bools, read as one int16, are non-zero if either is.
    const Tensor pairs = allocate_tensor(Layout(in.shape()), DType::Int16, in.device());
    const Tensor halves = pairs.unsqueeze(-1).view(DType::Bool);
    for (const int part : {0, 1}) copy_locally(halves.select(-1, part), complex_part(in, part));
    copy_locally(out, pairs);
  } else if (!is_complex(out.dtype())) {
    copy_locally(out, complex_part(in, 0));
  } else {
    out.zero_();
    if (is_complex(in.dtype())) copy_locally(complex_part(out, 1), complex_part(in, 1));
    copy_locally(complex_part(out, 0), is_complex(in.dtype()) ? complex_part(in, 0) : in);
  }
}

}  // namespace

Tensor allocate_tensor(const Layout& layout, DType dtype, Device device, bool idle) {
  const std::int64_t nbytes = checked_mul(layout.extent(), itemsize(dtype));
  return {Storage(std::make_shared<Memory>(nbytes, device, idle)), dtype, layout};
}

Tensor complex_part(const Tensor& tensor, int part) {
  return tensor.unsqueeze(-1).view(component_type(tensor.dtype())).select(-1, part);
}

void copy_locally(const Tensor& out, const Tensor& in) {
  if (out.dtype() != in.dtype() && (is_complex(out.dtype()) || is_complex(in.dtype()))) {
    cast_complex(out, in);
    return;
  }
  Runtime& runtime = runtime_of(out);
  CopyPlanner planner(out, in, runtime.traits);
  runtime.enqueue(std::array{reads(in), writes(out)}, [&](Queue& queue) {
    ++(planner.encode(queue) ? runtime.byte_copies : runtime.kernel_copies);
  });
}

}  // namespace tensorsmith::detail
