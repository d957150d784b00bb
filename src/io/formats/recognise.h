// What a file is, from its first 512 bytes.
#pragma once

#include <string>
#include <string_view>

namespace tensorsmith::detail {

bool begins_tar(std::string_view head);
bool begins_safetensors(std::string_view head);
bool begins_zip(std::string_view head);
bool begins_pickle(std::string_view head);
bool begins_json(std::string_view head);

/// For a file of no format of ours: what it looks like, and what to do.
std::string what_else_begins(std::string_view head);

}  // namespace tensorsmith::detail
