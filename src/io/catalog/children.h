// What lies within a node, under the keys that dotted names are made of.
#pragma once

#include <string>
#include <vector>

#include "io/catalog/faults.h"
#include "io/catalog/graph.h"

namespace tensorsmith::detail {

struct Child {
  Node node;
  Node key = {};
  const char* label = nullptr;  ///< in place of a key
  bool is_state = true;         ///< false for what a module's state_dict leaves out
};

/// Without `with_atoms`, None, numbers and strings are left out.
std::vector<Child> children_of(const Node& node, bool with_atoms, Budget& budget);

}  // namespace tensorsmith::detail
