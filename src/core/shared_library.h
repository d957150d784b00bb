// Libraries that are loaded on first use, so that those who only load weights never need them.
#pragma once

#include <filesystem>
#include <initializer_list>
#include <string_view>

namespace tensorsmith::detail {

/// Adds a folder to search, such as one that a pip package installed.
void add_library_folder(const std::filesystem::path& folder);

/// The first of `names` that the added folders or the system have, or null.
void* open_library(std::initializer_list<std::string_view> names);
/// The first of `names` that the library defines, or null.
void* find_symbol(void* library, std::initializer_list<const char*> names);

}  // namespace tensorsmith::detail
