#include "autograd/variable.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <stdexcept>

#include "core/memory.h"
#include "core/text.h"
#include "ops/checks.h"
#include "tensorsmith/error.h"
#include "tensorsmith/factories.h"
#include "tensorsmith/ops.h"

namespace tensorsmith::detail::autograd {
namespace {

std::uint64_t version_of(const Tensor& tensor) { return tensor.storage().memory().version(); }

struct Leaf : Node {
  explicit Leaf(const Tensor& value) : Node("leaf", value) {}

  std::mutex mutex;
  std::optional<Tensor> grad;
};

Leaf& as_leaf(Node& node) { return static_cast<Leaf&>(node); }

// Sums over the dimensions along which an input was broadcast.
Tensor fitted(Tensor gradient, const Node& input) {
  if (gradient.shape() != input.shape) {
    const std::int64_t added = gradient.dim() - std::ssize(input.shape);
    Dims dims;
    for (std::int64_t d = 0; d < gradient.dim(); ++d) {
      if (d < added || input.shape[d - added] != gradient.size(d)) dims.push_back(d);
    }
    gradient = sum(gradient, dims, true).reshape(input.shape);
  }
  return gradient.to(input.device, input.dtype);
}

void accumulate(Leaf& leaf, const Tensor& gradient) {
  const std::lock_guard lock(leaf.mutex);
  if (leaf.grad) {
    add(*leaf.grad, gradient, 1, leaf.grad);
  } else {
    leaf.grad = empty(leaf.shape, leaf.dtype, leaf.device).copy_(gradient);
  }
}

}  // namespace

Node::Node(std::string_view operation, const Tensor& result)
    : operation(operation), shape(result.shape()), dtype(result.dtype()), device(result.device()) {
  static std::atomic<std::uint64_t> made = 0;
  order = ++made;
}

// A long chain would overflow the stack if each node destroyed the next.
Node::~Node() {
  std::vector<std::shared_ptr<Node>> pending = std::move(inputs);
  while (!pending.empty()) {
    const std::shared_ptr<Node> node = std::move(pending.back());
    pending.pop_back();
    if (node.use_count() != 1) continue;
    std::ranges::move(node->inputs, std::back_inserter(pending));
  }
}

bool& grad_enabled() {
  thread_local bool enabled = true;
  return enabled;
}

bool is_recorded(const std::vector<const Variable*>& inputs) {
  return grad_enabled() && std::ranges::any_of(inputs, [](const Variable* input) {
           return input != nullptr && input->requires_grad();
         });
}

void Variable::set_requires_grad(bool wanted) {
  if (wanted == requires_grad()) return;
  if (!is_leaf()) throw Error("only a leaf's requires_grad can be changed; use .detach()");
  if (wanted && !is_floating_point(value_.dtype()) && !is_complex(value_.dtype())) {
    throw DTypeError(
        text("a tensor of ", value_.dtype(), " cannot require a gradient; cast it with .float()"));
  }
  node_ = wanted ? std::make_shared<Leaf>(value_) : nullptr;
}

void Variable::set_value(Tensor value) {
  if (!is_leaf()) throw Error("only a leaf's data can be replaced; use .detach()");
  const bool alike = value.shape() == value_.shape() && value.dtype() == value_.dtype() &&
                     value.device() == value_.device();
  Variable replaced(std::move(value));
  replaced.set_requires_grad(requires_grad());
  if (alike) replaced.node_ = node_;
  *this = std::move(replaced);
}

std::optional<Tensor> Variable::grad() const {
  if (!node_ || !is_leaf()) return std::nullopt;
  const std::lock_guard lock(as_leaf(*node_).mutex);
  return as_leaf(*node_).grad;
}

void Variable::set_grad(std::optional<Tensor> grad) {
  if (!node_ || !is_leaf()) {
    if (grad) throw Error("only a leaf that requires a gradient can be given one");
    return;
  }
  if (grad) check_same_device("grad", {{"the tensor", &value_}, {"the gradient", &*grad}});
  if (grad && (grad->shape() != value_.shape() || grad->dtype() != value_.dtype())) {
    throw std::invalid_argument(text("grad: the gradient is ", grad->dtype(), ' ', grad->shape(),
                                     " but the tensor is ", value_.dtype(), ' ', value_.shape()));
  }
  const std::lock_guard lock(as_leaf(*node_).mutex);
  as_leaf(*node_).grad.swap(grad);
}

const std::shared_ptr<Node>& Variable::current_node(std::string_view operation) const {
  if (!version_ || *version_ == version_of(value_)) return node_;
  throw Error(text(operation, ": the result of ", node_->operation,
                   " was overwritten in place, so its ",
                   "gradient would be wrong; write to a clone(), or use the out-of-place form"));
}

Variable Variable::record(std::string_view operation, Tensor result,
                          const std::vector<const Variable*>& inputs, Backward backward) {
  Variable variable(std::move(result));
  const DType dtype = variable.value_.dtype();
  if (!is_recorded(inputs) || (!is_floating_point(dtype) && !is_complex(dtype))) return variable;
  variable.node_ = std::make_shared<Node>(operation, variable.value_);
  variable.node_->backward = std::move(backward);
  variable.version_ = version_of(variable.value_);
  for (const Variable* input : inputs) {
    variable.node_->inputs.push_back(input != nullptr ? input->current_node(operation) : nullptr);
    if (input != nullptr && input->value_.storage() == variable.value_.storage())
      variable.version_ = input->version_;
  }
  return variable;
}

void Variable::check_rewritable(std::string_view operation) const {
  if (requires_grad() && !version_) {
    throw Error(text(operation, ": a leaf that requires a gradient, or a view of one, cannot be ",
                     "written in place; do it under no_grad(), or write to a clone()"));
  }
  if (value_.storage().use_count() > 1) {
    throw Error(text(operation, ": writing in place would make a gradient wrong, as a view or a ",
                     "backward pass shares this tensor's data; use the out-of-place form"));
  }
}

void Variable::take_history(const Variable& computed) {
  node_ = computed.node_;
  version_ = node_ ? std::optional(version_of(value_)) : std::nullopt;
}

Variable Variable::snapshot() const {
  Variable copy(value_.clone());
  current_node("an in-place operation");
  copy.take_history(*this);
  return copy;
}

void Variable::backward(const std::optional<Tensor>& gradient, bool retain_graph) const {
  if (!node_) {
    throw Error(
        "backward: this tensor depends on nothing that requires a gradient, or was computed under "
        "no_grad()");
  }
  if (gradient ? gradient->shape() != value_.shape() : value_.numel() != 1) {
    throw std::invalid_argument(
        text("backward: a tensor of shape ", value_.shape(),
             " needs a gradient of that shape; or reduce it with .sum() first"));
  }
  if (gradient) check_same_device("backward", {{"the tensor", &value_}, {"gradient", &*gradient}});
  struct Pending {
    std::shared_ptr<Node> node;
    Tensor gradient;
  };
  // The latest first, so that a node runs once all of its uses have.
  std::map<std::uint64_t, Pending, std::greater<>> pending;
  pending.emplace(node_->order,
                  Pending{current_node("backward"),
                          gradient ? gradient->to(value_.dtype())
                                   : ones(value_.shape(), value_.dtype(), value_.device())});
  std::vector<Pending> leaves;
  while (!pending.empty()) {
    const Pending next = std::move(pending.extract(pending.begin()).mapped());
    Node& node = *next.node;
    if (node.is_leaf()) {
      leaves.push_back(next);
      continue;
    }
    if (!node.backward) {
      throw Error(text("backward: the graph through ", node.operation,
                       " was freed by an earlier backward(); ",
                       "pass retain_graph=True there, or detach() what is carried over"));
    }
    std::vector<bool> wanted;
    wanted.reserve(node.inputs.size());
    for (const auto& input : node.inputs) wanted.push_back(input != nullptr);
    const Gradients gradients = node.backward(next.gradient, wanted);
    if (!retain_graph) node.backward = nullptr;
    for (std::size_t k = 0; k < gradients.size(); ++k) {
      const std::optional<Tensor>& given = gradients[k];
      if (!wanted[k] || !given) continue;
      const Pending arrived{node.inputs[k], fitted(*given, *node.inputs[k])};
      const auto [entry, first] = pending.try_emplace(arrived.node->order, arrived);
      if (!first) entry->second.gradient = add(entry->second.gradient, arrived.gradient);
    }
  }
  // Last, so that an error above changes no gradient.
  for (const Pending& leaf : leaves) accumulate(as_leaf(*leaf.node), leaf.gradient);
}

Saved::Saved(std::string_view operation, Tensor tensor)
    : operation_(operation), tensor_(std::move(tensor)), version_(version_of(tensor_)) {}

const Tensor& Saved::get() const {
  if (version_ == version_of(tensor_)) return tensor_;
  throw Error(
      text("backward: a tensor of shape ", tensor_.shape(), " that ", operation_,
           " needs was overwritten in place; write to a clone(), or use the out-of-place form"));
}

}  // namespace tensorsmith::detail::autograd
