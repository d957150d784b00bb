#include "io/catalog/children.h"

#include <algorithm>
#include <array>
#include <set>

#include "io/catalog/containers.h"
#include "io/formats/torch/numpy.h"

namespace tensorsmith::detail {
namespace {

constexpr std::array<std::string_view, 3> kModuleTables = {"_parameters", "_buffers", "_modules"};

class Lister {
 public:
  Lister(bool with_atoms, Budget& budget) : with_atoms_(with_atoms), budget_(budget) {}

  std::vector<Child> list(const Node& node) {
    if (const std::optional<Nodes> items = dict_items(node, budget_)) {
      add_items(*items);
    } else if (const std::optional<Nodes> elements = list_elements(node, budget_)) {
      add_elements(*elements);
    } else if (const Composite* composite = as<Composite>(node)) {
      add_items(composite->parts->items);
    } else if (const Object* object = as<Object>(node)) {
      add_object(*object);
    }
    return std::move(children_);
  }

 private:
  void add(const Child& child) {
    budget_.spend(1);
    if (with_atoms_ || !is_atom(child.node)) children_.push_back(child);
  }

  void add_items(const Nodes& items) {
    for (std::size_t i = 0; i < items.size(); i += 2) add({items[i + 1], items[i]});
  }

  void add_elements(const Nodes& elements) {
    for (std::int64_t i = 0; i < std::ssize(elements); ++i) add({elements[i], i});
  }

  void add_module(const Nodes& attributes) {
    std::set<std::string_view> unsaved;
    if (const Node* names = value_under(attributes, "_non_persistent_buffers_set")) {
      for (const Node& name : list_elements(*names, budget_).value_or(Nodes())) {
        if (const std::string* text = as_text(name)) unsaved.insert(*text);
      }
    }
    for (const std::string_view table_name : kModuleTables) {
      const Node* table = value_under(attributes, table_name);
      const Nodes items = dict_items(table != nullptr ? *table : None(), budget_).value_or(Nodes());
      for (std::size_t i = 0; i < items.size(); i += 2) {
        const std::string* name = as_text(items[i]);
        add({items[i + 1], items[i], nullptr, name == nullptr || !unsaved.contains(*name)});
      }
    }
    for (std::size_t i = 0; i < attributes.size(); i += 2) {
      const auto is_it = [&](std::string_view table) { return is_text(attributes[i], table); };
      if (std::ranges::none_of(kModuleTables, is_it)) {
        add({attributes[i + 1], attributes[i], nullptr, false});
      }
    }
  }

  void add_object(const Object& object) {
    if (numpy_maker(path_of(object.callee)) != NumpyMaker::None) return;
    const Nodes attributes = attributes_in(object.state, budget_);
    if (value_under(attributes, "_parameters") != nullptr &&
        value_under(attributes, "_modules") != nullptr) {
      return add_module(attributes);
    }
    add_items(attributes);
    if (attributes.empty() && !is_none(object.state)) add({object.state, {}, "state"});
    add_items(without_repeats(object.items, budget_));
    add_elements(object.elements);
    add({object.args, {}, "args"});
    if (!is_none(object.kwargs)) add({object.kwargs, {}, "kwargs"});
  }

  bool with_atoms_;
  Budget& budget_;
  std::vector<Child> children_;
};

}  // namespace

std::vector<Child> children_of(const Node& node, bool with_atoms, Budget& budget) {
  return Lister(with_atoms, budget).list(node);
}

}  // namespace tensorsmith::detail
