#include "io/catalog/names.h"

#include <algorithm>
#include <functional>
#include <unordered_map>
#include <unordered_set>

#include "io/catalog/children.h"
#include "io/catalog/keys.h"

namespace tensorsmith::detail {
namespace {

/// Goes depth first through everything that the root reaches, with a stack of its own.
class Walk {
 public:
  struct Rules {
    /// Returns whether it takes the node, whose insides are then passed over.
    std::function<bool(const std::string& name, const Node& node, bool is_state)> take;
    bool only_state = false;
    bool wants_atoms = false;
  };

  Walk(Rules rules, Budget& budget) : rules_(std::move(rules)), budget_(budget) {}

  void run(const Node& root) {
    enter(root, true);
    while (!stack_.empty()) {
      Level& level = stack_.back();
      if (level.next == level.children.size()) {
        leave();
        continue;
      }
      const Child child = level.children[level.next++];
      if (rules_.only_state && !child.is_state) continue;
      name_.resize(level.name_size);
      if (!name_.empty()) name_ += '.';
      name_ += child.label != nullptr ? child.label : spell_key(child.key);
      enter(child.node, level.is_state && child.is_state);
    }
  }

 private:
  struct Level {
    Node node;
    std::vector<Child> children;
    std::size_t name_size;
    std::size_t taken_before;
    bool is_state;
    std::size_t next = 0;
  };

  void enter(const Node& node, bool is_state) {
    budget_.spend(1 + name_.size() / 16);
    if (rules_.take(name_, node, is_state)) {
      ++taken_;
      return;
    }
    if (!closed_.insert(identity_of(node)).second) return;
    const double deepest = budget_.limits().max_depth;
    if (static_cast<double>(stack_.size()) > deepest) {
      over_limit("nests too deeply", "max_depth", deepest);
    }
    stack_.push_back(
        {node, children_of(node, rules_.wants_atoms, budget_), name_.size(), taken_, is_state});
  }

  // What gave nothing stays closed. So does an object once its values are named, as objects often
  // refer to each other in more ways than could be listed.
  void leave() {
    const Level& level = stack_.back();
    if (taken_ > level.taken_before && !(rules_.wants_atoms && as<Object>(level.node) != nullptr)) {
      closed_.erase(identity_of(level.node));
    }
    stack_.pop_back();
  }

  Rules rules_;
  Budget& budget_;
  std::string name_;
  std::vector<Level> stack_;
  std::unordered_set<const void*> closed_;
  std::size_t taken_ = 0;
};

class UniqueNames {
 public:
  std::string claim(const std::string& wanted) {
    std::string name = wanted;
    while (!taken_.insert(name).second)
      name = wanted + '#' + std::to_string(++repeats_[wanted] + 1);
    return name;
  }

 private:
  std::unordered_set<std::string> taken_;
  std::unordered_map<std::string, std::size_t> repeats_;
};

bool is_value(const Node& node) {
  if (const Object* object = as<Object>(node)) return is_plain_value(*object);
  return is_atom(node) || as<Global>(node) != nullptr;
}

}  // namespace

std::vector<Entry> name_tensors(const Node& root, Budget budget, bool only_state) {
  std::vector<Entry> entries;
  UniqueNames names;
  const auto take = [&](const std::string& name, const Node& node, bool is_state) {
    const StoredTensor* tensor = as<StoredTensor>(node);
    if (tensor != nullptr) entries.push_back({names.claim(name), tensor, is_state});
    return tensor != nullptr;
  };
  Walk({.take = take, .only_state = only_state}, budget).run(root);
  return entries;
}

std::vector<NamedValue> name_values(const Node& root, Budget budget) {
  std::vector<NamedValue> values;
  UniqueNames names;
  const auto take = [&](const std::string& name, const Node& node, bool /*is_state*/) {
    if (is_value(node)) values.push_back({names.claim(name), node});
    return is_value(node);
  };
  Walk({.take = take, .wants_atoms = true}, budget).run(root);
  return values;
}

}  // namespace tensorsmith::detail
