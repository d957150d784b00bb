#include "io/transfer/read_plan.h"

#include <algorithm>
#include <map>
#include <stdexcept>

#include "core/checked.h"
#include "core/dtypes.h"
#include "io/transfer/staging.h"

namespace tensorsmith::detail {
namespace {

// So that two threads never fault in the same page.
constexpr std::uint64_t kPieceSize = kHugePage;
// Longer runs let the system read ahead of each thread. The last bytes go in short pieces, so that
// all threads finish together.
constexpr std::uint64_t kLongPieceSize = 16 * kMiB;
constexpr std::uint64_t kLastBytes = 256 * kMiB;
// Reading across a shorter gap costs less than another system call.
constexpr std::uint64_t kWidestGap = 4 * kKiB;

void check(const ReadRange& range) {
  range.source->check_range(range.offset, range.stored_size(), range.label);
  const std::uint64_t element = range.cast ? itemsize(range.cast->from) : range.swap_width;
  const bool castable = !range.cast || (range.storage && is_floating_point(range.cast->from) &&
                                        is_numeric(range.cast->from) && is_numeric(range.cast->to));
  const bool fits = !range.storage || range.destination(range.size) <= memory_of(range)->size();
  if (element == 0 || range.size % element != 0 || !castable || !fits) {
    throw std::invalid_argument(text(range.label, " does not fit the storage it is read into"));
  }
}

bool can_share_a_read(const ReadRange& range) {
  return range.storage && !range.deflated_size && !range.cast;
}

bool can_follow(const ReadRange& first, const ReadRange& previous, const ReadRange& next) {
  const std::uint64_t previous_end = previous.offset + previous.size;
  return can_share_a_read(first) && can_share_a_read(next) && next.source == first.source &&
         next.storage->device() == first.storage->device() && next.offset >= previous_end &&
         next.offset - previous_end <= kWidestGap &&
         next.offset + next.size - first.offset <= Staging::kSize;
}

}  // namespace

std::uint64_t ReadTask::file_end() const {
  const ReadRange& last = *ranges.back();
  return last.offset + (ranges.size() > 1 || last.deflated_size ? last.stored_size() : end);
}

ReadPlan::ReadPlan(std::span<const ReadRange> ranges) {
  std::map<const Source*, std::size_t> first_use;
  for (const ReadRange& range : ranges) {
    check(range);
    first_use.try_emplace(range.source.get(), first_use.size());
    total_bytes_ += range.size;
    if (range.size > 0) order_.push_back(&range);
  }
  std::stable_sort(order_.begin(), order_.end(), [&](const ReadRange* a, const ReadRange* b) {
    if (a->source == b->source) return a->offset < b->offset;
    return first_use[a->source.get()] < first_use[b->source.get()];
  });

  std::uint64_t left = total_bytes_;
  for (std::span<const ReadRange* const> rest = order_; !rest.empty();) {
    const ReadRange& range = *rest.front();
    std::size_t count = 1;
    while (count < rest.size() && can_follow(range, *rest[count - 1], *rest[count])) ++count;
    for (std::uint64_t at = 0; at < range.size; at = tasks_.back().end) {
      const std::uint64_t piece = left - at > kLastBytes ? kLongPieceSize : kPieceSize;
      const std::uint64_t end = range.deflated_size ? range.size : std::min(range.size, at + piece);
      tasks_.push_back({rest.first(count), at, end});
    }
    for (const ReadRange* planned : rest.first(count)) left -= planned->size;
    rest = rest.subspan(count);
  }
}

}  // namespace tensorsmith::detail
