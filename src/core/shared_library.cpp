#include "core/shared_library.h"

#include <dlfcn.h>

#include <mutex>
#include <vector>

namespace tensorsmith::detail {
namespace {

std::mutex folders_mutex;
std::vector<std::filesystem::path> folders;

}  // namespace

void add_library_folder(const std::filesystem::path& folder) {
  const std::lock_guard lock(folders_mutex);
  folders.push_back(folder);
}

void* open_library(std::initializer_list<std::string_view> names) {
  const std::lock_guard lock(folders_mutex);
  for (const std::filesystem::path name : names) {
    for (const std::filesystem::path& folder : folders) {
      if (void* library = dlopen((folder / name).c_str(), RTLD_NOW | RTLD_LOCAL)) return library;
    }
    if (void* library = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL)) return library;
  }
  return nullptr;
}

void* find_symbol(void* library, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (void* symbol = library != nullptr ? dlsym(library, name) : nullptr) return symbol;
  }
  return nullptr;
}

}  // namespace tensorsmith::detail
