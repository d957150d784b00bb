// Arithmetic. With `out`, a call goes straight to src/ops; without, through src/autograd.
#include "casters.h"

#include "ops/compute.h"

namespace tensorsmith::python {
namespace {

namespace autograd = detail::autograd;
using detail::Op;

std::vector<autograd::Input> inputs_from(const py::args& arguments) {
  std::vector<autograd::Input> inputs;
  inputs.reserve(arguments.size());
  for (const py::handle argument : arguments) inputs.push_back(input_from(argument));
  return inputs;
}

/// Runs `compute` without the GIL, on `out` or null. Returns `out` itself if there is one.
template <typename Compute>
py::object into(const py::object& out, const Compute& compute) {
  if (!out.is_none() && !py::isinstance<Variable>(out)) {
    throw py::type_error("out must be a tensorsmith tensor");
  }
  auto* target = out.cast<Variable*>();
  Variable result = [&] {
    const WithoutGil released;
    return Variable(compute(target));
  }();
  return target == nullptr ? py::cast(std::move(result)) : out;
}

template <typename Recorded, typename Direct>
py::object either(std::string_view name, std::vector<const Variable*> inputs, const py::object& out,
                  const Recorded& recorded, const Direct& direct) {
  return into(out, [&](const Variable* target) -> Variable {
    if (target == nullptr) return recorded();
    inputs.push_back(target);
    autograd::refuse_recording(name, inputs);
    return direct(target->value());
  });
}

void bind_elementwise(py::module_& module) {
  py::enum_<Op> ops(module, "Op");
  constexpr const char* kNames[] = {
      "ADD",  "SUB",     "MUL",     "DIV",   "DIV_TRUNC", "DIV_FLOOR", "REMAINDER",
      "POW",  "MAXIMUM", "MINIMUM", "CLAMP", "CLAMP_MIN", "CLAMP_MAX", "WHERE",
      "EQ",   "NE",      "LT",      "LE",    "GT",        "GE",        "AND",
      "OR",   "XOR",     "NOT",     "NEG",   "ABS",       "EXP",       "LOG",
      "SQRT", "SIGMOID", "TANH",    "RELU",  "IS_FINITE"};
  static_assert(std::size(kNames) == static_cast<std::size_t>(Op::IsFinite) + 1);
  for (const detail::OpInfo& info : detail::op_table())
    ops.value(kNames[static_cast<int>(info.op)], info.op);

  module.def("apply", [](Op op, const py::object& out, const py::args& arguments) {
    const std::vector<autograd::Input> inputs = inputs_from(arguments);
    return into(out, [&](Variable* target) {
      if (target == nullptr) return autograd::apply(op, inputs);
      autograd::apply_into(*target, op, inputs);
      return *target;
    });
  });
}

void bind_reductions(py::module_& module) {
  module.def("total", [](bool averaged, const Variable& x, const Dims& dims, bool keepdim,
                         std::optional<DType> dtype, const py::object& out) {
    return either(
        averaged ? "mean" : "sum", {&x}, out,
        [&] { return (averaged ? autograd::mean : autograd::sum)(x, dims, keepdim, dtype); },
        [&](Out o) { return (averaged ? mean : sum)(x.value(), dims, keepdim, dtype, o); });
  });
  module.def("extreme", [](bool largest, const Variable& x, const Dims& dims, bool keepdim,
                           const py::object& out) {
    return either(
        largest ? "max" : "min", {&x}, out,
        [&] { return autograd::extreme(largest, x, dims, keepdim); },
        [&](Out o) { return (largest ? amax : amin)(x.value(), dims, keepdim, o); });
  });
  module.def("extreme_along", &autograd::extreme_along, kWithoutGil);
  module.def("position", [](bool largest, const Variable& x, std::optional<std::int64_t> dim,
                            bool keepdim, const py::object& out) {
    return into(out, [&](const Variable* target) {
      return (largest ? argmax : argmin)(x.value(), dim, keepdim, value_if(target));
    });
  });
  module.def("quantify", [](bool every, const Variable& x, const Dims& dims, bool keepdim,
                            const py::object& out) {
    return into(out, [&](const Variable* target) {
      return (every ? all : any)(x.value(), dims, keepdim, value_if(target));
    });
  });
  module.def("softmax",
             [](bool logarithm, const Variable& x, std::int64_t dim, const py::object& out) {
               return either(
                   "softmax", {&x}, out, [&] { return autograd::softmax(logarithm, x, dim); },
                   [&](Out o) { return (logarithm ? log_softmax : softmax)(x.value(), dim, o); });
             });
  module.def(
      "equal", [](const Variable& a, const Variable& b) { return equal(a.value(), b.value()); },
      kWithoutGil);
  module.def(
      "allclose",
      [](const Variable& a, const Variable& b, double rtol, double atol, bool equal_nan) {
        return allclose(a.value(), b.value(), rtol, atol, equal_nan);
      },
      kWithoutGil);
  module.def(
      "mse_loss",
      [](const Variable& input, const Variable& target, int reduction) {
        return autograd::mse_loss(input, target, static_cast<Reduction>(reduction));
      },
      kWithoutGil);
}

void bind_layers(py::module_& module) {
  module.def("cat", &autograd::cat, kWithoutGil);
  module.def("stack", &autograd::stack, kWithoutGil);
  module.def("index_select", [](const Variable& x, std::int64_t dim, const Variable& index,
                                const py::object& out) {
    return either(
        "index_select", {&x}, out, [&] { return autograd::index_select(x, dim, index.value()); },
        [&](Out o) { return index_select(x.value(), dim, index.value(), o); });
  });
  module.def(
      "embedding",
      [](const Variable& input, const Variable& weight, std::optional<std::int64_t> padding) {
        return autograd::embedding(input.value(), weight, padding);
      },
      kWithoutGil);
  module.def("matmul", [](const Variable& a, const Variable& b, const py::object& out) {
    return either(
        "matmul", {&a, &b}, out, [&] { return autograd::matmul(a, b); },
        [&](Out o) { return matmul(a.value(), b.value(), o); });
  });
  module.def("linear", [](const Variable& x, const Variable& weight, const Variable* bias,
                          const py::object& out) {
    return either(
        "linear", {&x, &weight, bias}, out, [&] { return autograd::linear(x, weight, bias); },
        [&](Out o) { return linear(x.value(), weight.value(), value_if(bias), o); });
  });
  module.def(
      "lstm",
      [](const Variable& input, const std::vector<Variable>& hx,
         const std::vector<Variable>& weights, std::int64_t layers, bool bias, bool batch_first,
         bool bidirectional) {
        return autograd::lstm(input, hx, weights, {layers, bias, batch_first, bidirectional});
      },
      kWithoutGil);
  module.def("check_devices", [](std::string_view operation,
                                 const std::vector<std::pair<std::string, Variable>>& named) {
    std::vector<detail::Argument> arguments;
    arguments.reserve(named.size());
    for (const auto& [name, variable] : named) arguments.push_back({name, &variable.value()});
    detail::check_have_data(operation, arguments);
  });
}

}  // namespace

void bind_operations(py::module_& module) {
  module.def("is_grad_enabled", [] { return autograd::grad_enabled(); });
  module.def("set_grad_enabled",
             [](bool enabled) { return std::exchange(autograd::grad_enabled(), enabled); });
  bind_elementwise(module);
  bind_reductions(module);
  bind_layers(module);
}

}  // namespace tensorsmith::python
