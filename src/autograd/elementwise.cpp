// Gradients of the element-wise operations.
#include "autograd/functions.h"
#include "core/text.h"
#include "ops/compute.h"
#include "tensorsmith/error.h"
#include "tensorsmith/factories.h"

namespace tensorsmith::detail::autograd {
namespace {

std::vector<const Variable*> variables_among(const std::vector<Input>& inputs) {
  std::vector<const Variable*> variables;
  variables.reserve(inputs.size() + 1);
  for (const Input& input : inputs) {
    const auto* variable = std::get_if<const Variable*>(&input);
    variables.push_back(variable != nullptr ? *variable : nullptr);
  }
  return variables;
}

std::vector<Operand> operands_of(const std::vector<Input>& inputs) {
  std::vector<Operand> operands;
  operands.reserve(inputs.size() + 1);
  for (const Input& input : inputs) {
    const auto* variable = std::get_if<const Variable*>(&input);
    operands.push_back(variable != nullptr ? Operand((*variable)->value())
                                           : Operand(std::get<Scalar>(input)));
  }
  return operands;
}

/// Holds only what the gradients that are wanted will read, so that the rest may be overwritten.
class Formula {
 public:
  Formula(Op op, const std::vector<Input>& inputs, const Tensor& result) : op_(op) {
    const std::vector<const Variable*> variables = variables_among(inputs);
    const std::string_view name = info_of(op).name;
    for (std::size_t k = 0; k < inputs.size(); ++k) {
      bool read = false;
      for (std::size_t of = 0; of < inputs.size(); ++of)
        read = read || (is_recorded({variables[of]}) && reads(of, k));
      if (variables[k] == nullptr) numbers_[k] = std::get<Scalar>(inputs[k]);
      if (variables[k] != nullptr && read) tensors_[k].emplace(name, variables[k]->value());
    }
    if (reads_result()) tensors_[kResult].emplace(name, result);
  }

  Gradients operator()(const Tensor& gradient, const std::vector<bool>& wanted) const {
    Gradients gradients(wanted.size());
    for (std::size_t k = 0; k < wanted.size(); ++k) {
      if (wanted[k]) gradients[k] = of(k, gradient);
    }
    return gradients;
  }

 private:
  static constexpr std::size_t kResult = 3;

  bool reads_result() const { return op_ == Op::Exp || (op_ >= Op::Sqrt && op_ <= Op::Relu); }

  // Whether the gradient of input `of` reads input `k`.
  bool reads(std::size_t of, std::size_t k) const {
    switch (op_) {
      case Op::Add:
      case Op::Sub:
      case Op::Neg:
      case Op::DivTrunc:
      case Op::DivFloor: return false;
      case Op::Mul: return k != of;
      case Op::Div: return k == 1 || of == 1;
      case Op::Remainder: return of == 1;
      case Op::Where: return k == 0;
      default: return !reads_result();
    }
  }

  Operand at(std::size_t k) const {
    const std::optional<Saved>& saved = tensors_[k];
    return saved ? Operand(saved->get()) : Operand(numbers_[k]);
  }

  Tensor of(std::size_t k, const Tensor& g) const {
    const auto only = [&](const Tensor& mask) { return where(mask, g, 0); };
    switch (op_) {
      case Op::Add: return k == 0 || numbers_[2].to_double() == 1 ? g : mul(g, at(2));
      case Op::Sub: return k == 0 ? g : mul(g, -numbers_[2].to_double());
      case Op::Mul: return mul(g, at(1 - k));
      case Op::Div: return k == 0 ? div(g, at(1)) : neg(mul(g, div(div(at(0), at(1)), at(1))));
      case Op::Remainder: return k == 0 ? g : neg(mul(g, div(at(0), at(1), Rounding::Floor)));
      case Op::Pow: return of_power(k, g);
      case Op::Maximum:
        return where(eq(at(0), at(1)), mul(g, 0.5), where(lt(at(k), at(1 - k)), 0, g));
      case Op::Minimum:
        return where(eq(at(0), at(1)), mul(g, 0.5), where(gt(at(k), at(1 - k)), 0, g));
      case Op::ClampMin: return only(k == 0 ? ge(at(0), at(1)) : lt(at(0), at(1)));
      case Op::ClampMax: return only(k == 0 ? le(at(0), at(1)) : gt(at(0), at(1)));
      case Op::Clamp:
        if (k == 0) return only(bitwise_and(ge(at(0), at(1)), le(at(0), at(2))));
        if (k == 1) return only(bitwise_and(lt(at(0), at(1)), lt(at(1), at(2))));
        return only(bitwise_or(gt(at(0), at(2)), lt(at(2), at(1))));
      case Op::Where: return k == 1 ? where(*at(0).tensor(), g, 0) : where(*at(0).tensor(), 0, g);
      case Op::Neg: return neg(g);
      case Op::Abs: return sub(only(gt(at(0), 0)), only(lt(at(0), 0)));
      case Op::Exp: return mul(g, at(kResult));
      case Op::Log: return div(g, at(0));
      case Op::Sqrt: return div(g, mul(at(kResult), 2));
      case Op::Sigmoid: return mul(mul(g, sub(1, at(kResult))), at(kResult));
      case Op::Tanh: return mul(g, sub(1, mul(at(kResult), at(kResult))));
      case Op::Relu: return where(le(at(kResult), 0), 0, g);
      default: return zeros(g.shape(), g.dtype(), g.device());  // A rounded quotient is flat.
    }
  }

  Tensor of_power(std::size_t k, const Tensor& g) const {
    const auto as_tensor = [&](std::size_t i) {
      const Operand operand = at(i);
      if (const Tensor* tensor = operand.tensor()) return tensor->to(g.device(), g.dtype());
      return full({}, *operand.scalar(), g.dtype(), g.device());
    };
    const Tensor base = as_tensor(0);
    const Tensor exponent = as_tensor(1);
    if (k == 0)
      return where(eq(exponent, 0), 0, mul(g, mul(exponent, pow(base, sub(exponent, 1)))));
    return mul(g, where(bitwise_and(eq(base, 0), ge(exponent, 0)), 0,
                        mul(pow(base, exponent), log(base))));
  }

  Op op_;
  std::array<std::optional<Saved>, 4> tensors_;
  std::array<Scalar, 4> numbers_{0, 0, 0, 0};
};

}  // namespace

Variable apply(Op op, const std::vector<Input>& inputs) {
  Tensor result = elementwise(op, operands_of(inputs));
  const std::vector<const Variable*> variables = variables_among(inputs);
  if (!is_recorded(variables)) return result;
  return Variable::record(info_of(op).name, result, variables, Formula(op, inputs, result));
}

void apply_into(Variable& out, Op op, const std::vector<Input>& inputs) {
  std::vector<const Variable*> variables = variables_among(inputs);
  const bool in_place = variables[0] == &out;
  variables.push_back(&out);
  if (!is_recorded(variables)) {
    elementwise(op, operands_of(inputs), out.value());
    return;
  }
  const std::string_view name = info_of(op).name;
  if (!in_place) refuse_recording(name, variables);
  out.check_rewritable(name);
  const Variable before = out.snapshot();
  std::vector<Input> read = inputs;
  for (std::size_t k = 0; k < read.size(); ++k) {
    if (variables[k] == &out) read[k] = &before;
  }
  const Variable computed = autograd::apply(op, read);
  check_out(name, out.value(), computed.value().shape(), computed.value().dtype());
  out.value().copy_(computed.value());
  out.take_history(same_elements(name, computed, computed.value().to(out.value().dtype())));
}

void refuse_recording(std::string_view operation, const std::vector<const Variable*>& inputs) {
  if (!is_recorded(inputs)) return;
  throw Error(text(operation,
                   ": out= records no gradient, and an argument requires one; leave out= off, or "
                   "use no_grad()"));
}

}  // namespace tensorsmith::detail::autograd
