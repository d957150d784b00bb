// The shaders, compiled ahead as C++ and found again by their exact source.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>

#include "rules.h"

namespace metal_sim {

struct Binding {
  std::byte* data = nullptr;
  std::size_t size = 0;
};
using Bindings = std::array<Binding, 31>;

struct Grid {
  std::uint32_t groups;
  std::uint32_t group_size;
};

struct Kernel {
  std::uint32_t largest_group;
  void (*launch)(const Bindings& bindings, Grid grid);
};
using Kernels = std::map<std::string, Kernel>;

bool register_shader(const char* source, Kernels kernels);

template <typename T>
T* bound(const Bindings& bindings, std::size_t index) {
  const Binding& binding = bindings[index];
  require(binding.data != nullptr, "a kernel's argument was not bound");
  require(binding.size >= sizeof(T), "a kernel's argument is larger than what was bound");
  require(reinterpret_cast<std::uintptr_t>(binding.data) % alignof(T) == 0,
          "setBuffer's offset is not aligned for the argument's type");
  return reinterpret_cast<T*>(binding.data);
}

}  // namespace metal_sim
