#include "ops/checks.h"

#include <algorithm>
#include <map>
#include <stdexcept>

#include "core/text.h"
#include "tensorsmith/error.h"

namespace tensorsmith::detail {

std::int64_t wrap_dim(std::string_view operation, std::int64_t dim, std::int64_t rank) {
  const std::int64_t count = std::max<std::int64_t>(rank, 1);
  if (dim < -count || dim >= count) {
    throw std::out_of_range(text(operation, ": dimension ", dim, " is out of range; expected ",
                                 -count, " to ", count - 1));
  }
  return dim < 0 ? dim + count : dim;
}

Dims wrap_dims(std::string_view operation, const Dims& dims, std::int64_t rank) {
  Dims wrapped;
  for (const std::int64_t given : dims) {
    const std::int64_t dim = wrap_dim(operation, given, rank);
    if (std::find(wrapped.begin(), wrapped.end(), dim) != wrapped.end()) {
      throw std::invalid_argument(text(operation, ": ", dims, " names dimension ", dim, " twice"));
    }
    wrapped.push_back(dim);
  }
  return wrapped;
}

void check_same_device(std::string_view operation, const std::vector<Argument>& arguments) {
  const Argument& first = arguments.front();
  const Device device = first.tensor->device();
  std::map<std::string, std::vector<std::string>> misplaced;
  std::size_t count = 0;
  for (const Argument& argument : arguments) {
    if (argument.tensor->device() == device) continue;
    misplaced[argument.tensor->device().str()].push_back(argument.name);
    ++count;
  }
  if (count == 0) return;
  std::string message = text(operation, ": ");
  for (const auto& [place, names] : misplaced) {
    if (place != misplaced.begin()->first) message += ", and ";
    for (std::size_t i = 0; i < names.size(); ++i) {
      if (i > 0) message += i + 1 < names.size() ? ", " : " and ";
      message += names[i];
    }
    message += text(names.size() > 1 ? " are on " : " is on ", place);
  }
  const std::string target = device.index() == 0 ? std::string(name(device.type())) : device.str();
  const char* them = count > 1 ? "them" : "it";
  throw DeviceMismatchError(text(message, " but ", first.name, " is on ", device, "; create ", them,
                                 " with device=\"", target, "\" or move ", them, " with .to(\"",
                                 target, "\")"));
}

void check_writable(std::string_view operation, const Tensor& out) {
  if (!out.layout().overlaps_itself()) return;
  throw std::invalid_argument(text(operation, ": the view to be written overlaps itself (shape ",
                                   out.shape(), ", strides ", out.strides(),
                                   "), so the result would be undefined; clone() it first"));
}

}  // namespace tensorsmith::detail
