#include "io/formats/recognise.h"

#include <algorithm>
#include <cstring>

#include "core/text.h"
#include "io/formats/json.h"
#include "io/formats/safetensors_header.h"

namespace tensorsmith::detail {
namespace {

using namespace std::string_view_literals;

struct Signature {
  std::string_view start;
  std::string_view verdict;
};

constexpr std::string_view kCompressed = "a compressed file; unpack it and load what it holds";
constexpr Signature kSignatures[] = {
    {"version https://git-lfs",
     "a Git LFS pointer; fetch the real file with `git lfs pull`, or download it directly"},
    {"/annex/objects/", "a git-annex pointer; fetch the real file with `git annex get`"},
    {"GGUF", "a GGUF model; open it with llama.cpp, or get the model's PyTorch weights"},
    {"\x89HDF\r\n", "an HDF5 file, as Keras writes; open it with h5py"},
    {"\x93NUMPY", "a NumPy array; open it with numpy.load"},
    {"\x1f\x8b", kCompressed},
    {"BZh", kCompressed},
    {"\xfd"
     "7zXZ",
     kCompressed},
    {"\x28\xb5\x2f\xfd", kCompressed},
    {"7z\xbc\xaf", kCompressed},
    {"Rar!", kCompressed},
    {"<",
     "a web page (HTML or XML), probably an error from a failed download; check the link and "
     "your access, and download it again"},
    {"\0\0\0\0\0\0\0\0"sv, "blank at its start, as an unfinished download is; download it again"},
};

// The text after any byte-order mark and white space.
std::string_view trimmed(std::string_view head) {
  if (head.starts_with("\xef\xbb\xbf")) head.remove_prefix(3);
  return head.substr(std::min(head.find_first_not_of(" \t\r\n"), head.size()));
}

}  // namespace

bool begins_tar(std::string_view head) {
  return head.size() >= 262 && head.substr(257, 5) == "ustar";
}

bool begins_safetensors(std::string_view head) {
  if (head.size() < 9) return false;
  std::uint64_t length = 0;
  std::memcpy(&length, head.data(), sizeof length);
  // Leaves room above the limit, so that the header's reader can report it.
  return length >= 2 && length <= 10 * kLargestHeader && trimmed(head.substr(8)).starts_with('{');
}

bool begins_zip(std::string_view head) { return head.starts_with("PK\3\4"); }

bool begins_pickle(std::string_view head) {
  const bool has_protocol = head.size() > 2 && head[0] == '\x80' && head[1] >= 2 && head[1] <= 5;
  return has_protocol || head.starts_with("L119547037146038801333356");
}

bool begins_json(std::string_view head) { return trimmed(head).starts_with('{'); }

std::string what_else_begins(std::string_view head) {
  if (head.empty()) return "empty; download or copy it again";
  for (const auto& [start, verdict] : kSignatures) {
    if (head.starts_with(start) || trimmed(head).starts_with(start)) return std::string(verdict);
  }
  // A protobuf whose first field is a small version number, and whose second is a string or
  // message.
  if (head.size() > 2 && head[0] == 8 && head[1] > 0 && head[1] < 32 && (head[2] & 7) == 2) {
    return "an ONNX model; open it with onnx or onnxruntime, or get the model's PyTorch weights";
  }
  const std::string_view line = head.substr(0, std::min<std::size_t>(head.find('\n'), 60));
  if (!line.empty() && std::ranges::all_of(line, [](char c) { return c >= ' ' && c <= '~'; })) {
    return text("text that begins ", quoted_name(line),
                ", perhaps from a failed download; check the link and download it again");
  }
  return "in no format that PyTorch or safetensors writes; check where it came from";
}

}  // namespace tensorsmith::detail
