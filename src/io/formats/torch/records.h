// PyTorch's set of named records, whether in a zip or unzipped to a folder.
#pragma once

#include "io/formats/formats.h"

// The bindings catch this, and on macOS that needs default visibility.
#pragma GCC visibility push(default)
namespace tensorsmith::detail {

/// A sound zip that is not one checkpoint. The Python package tells what it is from its members.
class OtherArchiveError : public CheckpointError {
 public:
  OtherArchiveError(const std::string& message, std::string file, std::vector<std::string> members)
      : CheckpointError(message),
        details(std::make_shared<Details>(Details{std::move(file), std::move(members)})) {}

  struct Details {
    std::string file;
    std::vector<std::string> members;
  };
  std::shared_ptr<const Details> details;
};

Parsed read_torch_zip(const File& file, Catalog& catalog);
/// Whether data.pkl is in this folder, or in the only one within it.
bool is_unzipped(const Folder& folder);
Parsed read_unzipped(const Folder& folder, Catalog& catalog);

}  // namespace tensorsmith::detail
#pragma GCC visibility pop
