// Reverse-mode gradients: tensors that remember how they were computed.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "tensorsmith/tensor.h"

namespace tensorsmith::detail::autograd {

/// For each input, its gradient or nothing. `wanted` says which are needed. A gradient may still
/// be broadcast, or of another dtype or device.
using Gradients = std::vector<std::optional<Tensor>>;
using Backward = std::function<Gradients(const Tensor& gradient, const std::vector<bool>& wanted)>;

/// A leaf, or one recorded operation.
struct Node {
  Node(std::string_view operation, const Tensor& result);
  ~Node();
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;

  bool is_leaf() const { return inputs.empty(); }

  std::string_view operation;
  std::uint64_t order;  ///< above that of each input
  Dims shape;
  DType dtype;
  Device device;
  std::vector<std::shared_ptr<Node>> inputs;  ///< null where no gradient is needed
  Backward backward;                          ///< empty once it has run and was not retained
};

class Variable {
 public:
  Variable(Tensor value) : value_(std::move(value)) {}

  const Tensor& value() const { return value_; }
  bool requires_grad() const { return node_ != nullptr; }
  bool is_leaf() const { return !node_ || node_->is_leaf(); }
  std::string_view operation() const { return node_ ? node_->operation : ""; }
  void set_requires_grad(bool wanted);
  /// Gives a leaf other data, as Module.to does.
  void set_value(Tensor value);
  std::optional<Tensor> grad() const;
  void set_grad(std::optional<Tensor> grad);

  /// Adds to the `grad` of every leaf that this depends on.
  void backward(const std::optional<Tensor>& gradient, bool retain_graph) const;

  /// Makes `result` the outcome of an operation on `inputs`, of which some may be null.
  static Variable record(std::string_view operation, Tensor result,
                         const std::vector<const Variable*>& inputs, Backward backward);
  /// Throws unless an in-place operation that involves gradients may write to this variable.
  void check_rewritable(std::string_view operation) const;
  /// Takes over the history of `computed`, whose values have just been written to this variable.
  void take_history(const Variable& computed);
  /// A copy with the same history, for an in-place operation to read.
  Variable snapshot() const;

 private:
  const std::shared_ptr<Node>& current_node(std::string_view operation) const;

  Tensor value_;
  std::shared_ptr<Node> node_;
  /// Of the storage, when the history was true. Leaves and their views have none.
  std::optional<std::uint64_t> version_;
};

/// This thread's switch.
bool& grad_enabled();
/// Whether an operation on these inputs, of which some may be null, is recorded.
bool is_recorded(const std::vector<const Variable*>& inputs);

/// A tensor that a backward function needs unchanged.
class Saved {
 public:
  Saved(std::string_view operation, Tensor tensor);
  const Tensor& get() const;

 private:
  std::string_view operation_;
  Tensor tensor_;
  std::uint64_t version_;
};

}  // namespace tensorsmith::detail::autograd
