#include "ops/elementwise.h"

#include <bit>
#include <stdexcept>

#include "core/dtypes.h"
#include "core/element.h"
#include "core/text.h"
#include "ops/compute.h"
#include "ops/local_copy.h"
#include "tensorsmith/error.h"

namespace tensorsmith::detail {
namespace {

using kernels::MapArgs;

DType dtype_of(const Scalar& scalar) {
  constexpr DType kByAlternative[] = {DType::Bool, DType::Int64, DType::UInt64, DType::Float32,
                                      DType::Complex64};
  return kByAlternative[scalar.value().index()];
}

int category_of(DType dtype) {
  return dtype == DType::Bool ? 0 : 1 + (is_floating_point(dtype) ? 1 : 0);
}

// As in PyTorch: tensors with dimensions decide, and scalar tensors, and then numbers, count only
// if they are of a higher category.
DType common_dtype(std::span<const Operand> operands) {
  std::array<std::optional<DType>, 3> by_rank;
  for (const Operand& operand : operands) {
    const Tensor* tensor = operand.tensor();
    const DType dtype = tensor != nullptr ? tensor->dtype() : dtype_of(*operand.scalar());
    std::optional<DType>& slot = by_rank[tensor == nullptr ? 2 : (tensor->dim() == 0 ? 1 : 0)];
    slot = slot ? promote(*slot, dtype) : dtype;
  }
  std::optional<DType> common;
  for (const std::optional<DType>& dtype : by_rank) {
    if (dtype && (!common || category_of(*dtype) > category_of(*common))) common = dtype;
  }
  return common.value_or(DType::Float32);
}

std::uint64_t bits_in(DType dtype, const Scalar& scalar) {
  if (const auto* whole = std::get_if<std::int64_t>(&scalar.value())) {
    return kernels::cast_bits(static_cast<std::uint64_t>(*whole), kernels::kInt64,
                              kernel_type(dtype));
  }
  return kernels::cast_bits(std::bit_cast<std::uint64_t>(scalar.to_double()), kernels::kFloat64,
                            kernel_type(dtype));
}

bool is_same_view(const Tensor& a, const Tensor& b) {
  return a.storage() == b.storage() && a.dtype() == b.dtype() && a.layout() == b.layout();
}

class Elementwise {
 public:
  Elementwise(Op op, std::vector<Operand> operands, Out out)
      : op_(op),
        info_(info_of(op)),
        kernel_(info_.kernel),
        operands_(std::move(operands)),
        out_(out) {
    choose_device();
    choose_dtypes();
    choose_shape();
    check_out(info_.name, out_, shape_, result_dtype_);
    read_host_scalars();
    check_values();
    lower();
  }

  Tensor run() {
    const bool direct = out_ && out_->dtype() == result_dtype_;
    const Tensor result = direct ? *out_ : allocate_tensor(result_layout(), result_dtype_, device_);
    if (result.numel() > 0) launch(result);
    return direct ? result : deliver(result, out_);
  }

 private:
  static bool is_host_scalar(const Tensor& tensor) {
    return tensor.dim() == 0 && tensor.device().type() == DeviceType::CPU;
  }

  void choose_device() {
    std::vector<Argument> arguments;
    for (std::size_t k = 0; k < operands_.size(); ++k) {
      const Tensor* tensor = operands_[k].tensor();
      const DType dtype = tensor != nullptr ? tensor->dtype() : dtype_of(*operands_[k].scalar());
      if (tensor != nullptr && !is_host_scalar(*tensor)) {
        arguments.push_back({info_.parameters[k], tensor});
      } else {
        check_computable(info_.name, info_.parameters[k], dtype, DeviceType::CPU);
      }
    }
    if (arguments.empty() && !out_) return;
    device_ = arguments.empty() ? out_->device() : arguments[0].tensor->device();
    check_arguments(info_.name, std::move(arguments), out_);
  }

  void choose_dtypes() {
    std::span<const Operand> promoted = operands_;
    if (op_ == Op::Where) {
      if (operands_[0].tensor() == nullptr || operands_[0].tensor()->dtype() != DType::Bool) {
        throw DTypeError("where: condition must be a bool tensor; make one with a comparison");
      }
      promoted = promoted.subspan(1);
    }
    if (kernel_ == kernels::kAdd) {
      if (operands_[2].scalar() == nullptr) {
        throw DTypeError(
            text(info_.name, ": alpha must be a number; multiply other by it instead"));
      }
      promoted = promoted.first(2);
    }
    dtype_ = common_dtype(promoted);
    if (info_.kind == OpInfo::Floating && !is_floating_point(dtype_)) dtype_ = DType::Float32;
    const auto is_bool = [](const Operand& o) { return common_dtype({&o, 1}) == DType::Bool; };
    if ((info_.kind == OpInfo::Number && dtype_ == DType::Bool) ||
        (op_ == Op::Sub && std::ranges::any_of(promoted, is_bool))) {
      throw DTypeError(
          text(info_.name, " is not defined for bool; cast with .long(), or use &, |, ^ and ~"));
    }
    if (info_.kind == OpInfo::Bitwise && is_floating_point(dtype_)) {
      throw DTypeError(
          text(info_.name, " is not defined for ", dtype_, "; it takes bool and integers"));
    }
    check_computable(info_.name, "the result", dtype_, device_);
    result_dtype_ = info_.kind == OpInfo::Test ? DType::Bool : dtype_;
  }

  void choose_shape() {
    for (std::size_t k = 0; k < operands_.size(); ++k) {
      const Tensor* tensor = operands_[k].tensor();
      if (tensor == nullptr || tensor->shape() == shape_) continue;
      std::optional<Dims> joint = broadcast_shapes(shape_, tensor->shape());
      if (!joint) {
        throw std::invalid_argument(text(info_.name, ": ", info_.parameters[k], " has shape ",
                                         tensor->shape(), ", which does not broadcast with ",
                                         shape_));
      }
      shape_ = std::move(*joint);
    }
  }

  void read_host_scalars() {
    for (Operand& operand : operands_) {
      if (operand.tensor() != nullptr && is_host_scalar(*operand.tensor()))
        operand = operand.tensor()->item();
    }
  }

  void check_values() const {
    const bool divides = op_ == Op::DivTrunc || op_ == Op::DivFloor || op_ == Op::Remainder;
    const bool selects = op_ >= Op::Clamp && op_ <= Op::Where;
    for (const Operand& operand : operands_) {
      if (selects && operand.scalar() != nullptr) encode(info_.name, *operand.scalar(), dtype_);
    }
    if (is_floating_point(dtype_) || operands_.size() < 2) return;
    const Scalar* last = operands_.back().scalar();
    if (kernel_ == kernels::kAdd && dtype_of(*last) == DType::Float32) {
      throw DTypeError(text(info_.name, ": alpha must be an integer for tensors of ", dtype_));
    }
    if (op_ == Op::Pow && last != nullptr && last->to_double() < 0) {
      throw std::invalid_argument(
          "pow: integers have no negative powers; cast with .float() first");
    }
    if (divides && Layout(shape_).numel() > 0 &&
        (last != nullptr ? *last : all(operands_[1].tensor()->to(dtype_)).item()).to_double() ==
            0) {
      throw std::invalid_argument(
          text(info_.name, ": other holds a 0, and integers cannot be divided by it"));
    }
  }

  // Rewrites the operations that have no kernel of their own.
  void lower() {
    if (op_ == Op::Neg) operands_.emplace_back(-1);
    if (op_ == Op::Relu) operands_.emplace_back(0);
    if (op_ == Op::Not) operands_.emplace_back(dtype_ == DType::Bool ? 1 : -1);
    if (op_ == Op::Sub) {
      const Scalar alpha = *operands_[2].scalar();
      const auto* whole = std::get_if<std::int64_t>(&alpha.value());
      operands_[2] = whole != nullptr ? Scalar(kernels::times(*whole, std::int64_t{-1}))
                                      : Scalar(-alpha.to_double());
      if (!is_floating_point(dtype_) && whole == nullptr)
        operands_[2] = static_cast<int>(-alpha.to_double());
    }
    if (op_ != Op::Pow || operands_[1].scalar() == nullptr || !is_floating_point(dtype_)) return;
    const double exponent = operands_[1].scalar()->to_double();
    if (exponent == 0.5) kernel_ = kernels::kSqrt;
    if (exponent == 2) {
      kernel_ = kernels::kMul;
      operands_[1] = operands_[0];
    }
  }

  Layout result_layout() const {
    for (const Operand& operand : operands_) {
      const Tensor* tensor = operand.tensor();
      if (tensor != nullptr && tensor->shape() == shape_ && tensor->layout().is_dense()) {
        return tensor->layout().packed();
      }
    }
    return Layout(shape_);
  }

  // Factors keep the domain's precision. Other numbers are first rounded as a tensor would be.
  std::uint64_t immediate(const Scalar& scalar) const {
    const DType domain = domain_of(dtype_);
    if (itemsize(dtype_) != 2 || domain != DType::Float32 || kernel_ <= kernels::kDivFloor) {
      return bits_in(domain, scalar);
    }
    return kernels::widen_float(static_cast<std::uint32_t>(bits_in(dtype_, scalar)),
                                kernel_type(dtype_));
  }

  void launch(const Tensor& result) {
    MapArgs args{
        {},
        {},
        {kernel_type(result_dtype_), kernels::kImmediate, kernels::kImmediate, kernels::kImmediate},
        kernel_type(dtype_),
        kernel_};
    std::array<const Tensor*, kernels::kMaxOperands> tensors{&result};
    for (std::size_t k = 0; k < operands_.size(); ++k) {
      if (const Scalar* scalar = operands_[k].scalar()) {
        args.immediates[k + 1] = immediate(*scalar);
        continue;
      }
      Tensor input = *operands_[k].tensor();
      if (op_ != Op::Where || k > 0) input = input.to(dtype_);
      if (may_share_bytes(input, result) && !is_same_view(input, result)) input = input.clone();
      operands_[k] = input.shape() == shape_ ? std::move(input) : input.expand(shape_);
      tensors[k + 1] = operands_[k].tensor();
      args.types[k + 1] = kernel_type(tensors[k + 1]->dtype());
    }
    run_kernel(Traversal(tensors), tensors, args);
  }

  Op op_;
  const OpInfo& info_;
  std::uint32_t kernel_;
  std::vector<Operand> operands_;
  Out out_;
  Device device_;
  DType dtype_ = DType::Float32;
  DType result_dtype_ = DType::Float32;
  Dims shape_;
};

}  // namespace

Tensor elementwise(Op op, std::vector<Operand> operands, Out out) {
  return Elementwise(op, std::move(operands), out).run();
}

}  // namespace tensorsmith::detail
