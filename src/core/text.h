#pragma once

#include <cstdint>
#include <locale>
#include <sstream>
#include <string>
#include <vector>

namespace tensorsmith::detail {

inline std::ostream& operator<<(std::ostream& out, const std::vector<std::int64_t>& values) {
  out << '[';
  for (std::size_t i = 0; i < values.size(); ++i) out << (i > 0 ? ", " : "") << values[i];
  return out << ']';
}

/// Prints as "1.50 GiB".
struct ByteSize {
  std::uint64_t bytes;
};

inline std::ostream& operator<<(std::ostream& out, ByteSize size) {
  if (size.bytes < 1024) return out << size.bytes << " bytes";
  auto scaled = static_cast<double>(size.bytes) / 1024;
  const char* prefix = "KMGTPE";
  for (; scaled >= 1024; ++prefix) scaled /= 1024;
  const std::streamsize precision = out.precision(2);
  out << std::fixed << scaled << std::defaultfloat << ' ' << *prefix << "iB";
  out.precision(precision);
  return out;
}

/// Joins its arguments into a message.
template <typename... Parts>
[[gnu::cold, gnu::noinline]] std::string text(const Parts&... parts) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  (out << ... << parts);
  return out.str();
}

}  // namespace tensorsmith::detail
