#include "io/formats/tar_directory.h"

#include <charconv>
#include <numeric>
#include <optional>
#include <utility>

#include "io/catalog/faults.h"

namespace tensorsmith::detail {
namespace {

constexpr std::uint64_t kBlock = 512;

[[noreturn]] void unreadable() { damaged("its tar is cut short or unreadable"); }

std::uint64_t number_in(std::string_view field, int base) {
  std::uint64_t value = 0;
  field.remove_prefix(std::min(field.find_first_not_of(' '), field.size()));
  if (base == 8 && field.starts_with('\x80')) {  // GNU's big-endian form, for 8 GiB and more
    for (const char byte : field.substr(1)) value = value << 8 | static_cast<std::uint8_t>(byte);
  } else {
    std::from_chars(field.begin(), field.end(), value, base);
  }
  return value;
}

bool has_its_checksum(std::string header) {
  const std::uint64_t saved = number_in(std::string_view(header).substr(148, 8), 8);
  header.replace(148, 8, 8, ' ');
  return saved == std::accumulate(header.begin(), header.end(), 0U, [](unsigned sum, char byte) {
           return sum + static_cast<std::uint8_t>(byte);
         });
}

// Each line of a pax header is "<length> <key>=<value>".
std::optional<std::uint64_t> size_in_pax(std::string_view lines) {
  const std::size_t found = lines.find(" size=");
  if (found == std::string_view::npos) return std::nullopt;
  return number_in(lines.substr(found + 6), 10);
}

}  // namespace

std::map<std::string, std::uint64_t> list_tar(Source& source) {
  std::map<std::string, std::uint64_t> starts;
  std::optional<std::uint64_t> announced_size;
  for (std::uint64_t at = 0; at + kBlock <= source.size();) {
    const std::string header = source.read_text(at, kBlock);
    if (!has_its_checksum(header)) break;  // The blocks of zeros at the end have none.
    const std::uint64_t size =
        std::exchange(announced_size, std::nullopt)
            .value_or(number_in(std::string_view(header).substr(124, 12), 8));
    at += kBlock;
    if (size > source.size() - at) unreadable();
    if (header[156] == 'x') {
      announced_size = size_in_pax(source.read_text(at, size));
    } else {
      starts[header.substr(0, std::min<std::size_t>(header.find('\0'), 100))] = at;
    }
    at += round_up(size, kBlock);
  }
  if (starts.empty()) unreadable();
  return starts;
}

}  // namespace tensorsmith::detail
