#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "io/bytes/source.h"

namespace tensorsmith::detail {

/// Where the data of each member of a tar begins, by the short name in its header.
std::map<std::string, std::uint64_t> list_tar(Source& source);

}  // namespace tensorsmith::detail
