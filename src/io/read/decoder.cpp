#include "io/read/decoder.h"

#include <algorithm>
#include <map>

#include "core/checked.h"
#include "core/parallel.h"
#include "core/text.h"
#include "io/codecs/unicode.h"
#include "io/read/region.h"
#include "ops/compute.h"
#include "tensorsmith/error.h"
#include "tensorsmith/factories.h"
#include "tensorsmith/stream.h"

namespace tensorsmith::detail {
namespace {

// Of codes. A GPU's rounds are long, so that the link seldom idles.
std::uint64_t round_size(Device device) { return device == Device() ? 64 * kMiB : 192 * kMiB; }

// The most values that are decoded at once. On the cpu, that is one thread's work: a huge page of
// the destination, or a temporary that stays in the cache.
std::int64_t step_size(const Encoding& encoding, const Piece& piece) {
  const bool is_direct = piece.is_direct(encoding);
  if (piece.destination.device() == Device()) return is_direct ? 1 << 20 : 1 << 18;
  if (is_direct) return INT64_MAX;
  const bool is_narrow = itemsize(piece.destination.dtype()) == 2;
  return (encoding.rotation != 0 ? 2 : (is_narrow ? 24 : 12)) << 20;
}

// The allocator would otherwise take room for more of the same.
Storage just_enough(std::int64_t size, Device device) {
  return Storage(std::make_shared<Memory>(size, device, false, std::span<const std::uint64_t>()));
}

Tensor temporary(std::int64_t count, DType dtype, Device device) {
  return {just_enough(count * itemsize(dtype), device), dtype, Layout({count})};
}

constexpr std::uint64_t kOperandAlignment = 256;

std::uint64_t padded_size(const StoredField& operand, const Box& box) {
  return round_up(box.numel() * itemsize(operand.tensor->dtype), kOperandAlignment);
}

// The bits of the least positive float32 of which the cast's watch finds this.
std::uint32_t least_with(unsigned finding, DType to) {
  const auto lacks_it = [&](std::uint32_t bits) {
    CastFindings found;
    CastWatch{.from = DType::Float32, .to = to, .findings = &found}.inspect(
        std::as_bytes(std::span(&bits, 1)));
    return !found.has(finding);
  };
  std::uint32_t low = 1;
  for (std::uint32_t high = kernels::kFloatInfinity; low < high;) {
    const std::uint32_t middle = low + (high - low) / 2;
    lacks_it(middle) ? low = middle + 1 : high = middle;
  }
  return low;
}

void set_limits(kernels::DecodeArgs& args, DType dtype) {
  thread_local std::map<DType, std::pair<std::uint32_t, std::uint32_t>> known{
      {DType::Float32, {1, kernels::kFloatInfinity}},
      {DType::Float64, {1, kernels::kFloatInfinity}}};
  const auto [limits, is_new] = known.try_emplace(dtype);
  if (is_new) {
    limits->second = {least_with(CastFindings::kSurvivor, dtype),
                      least_with(CastFindings::kOverflow, dtype) - 1};
  }
  std::tie(args.least_kept, args.most_kept) = limits->second;
}

// `out` is dense, and has the box's size.
void launch(kernels::DecodeArgs args, const Box& box, const Tensor& out, const Tensor& sights,
            const Tensor& fields) {
  args.first_batch = box.batches.begin;
  args.first_row = box.rows.begin;
  args.first_column = box.columns.begin;
  args.rows = box.rows.size();
  args.columns = box.columns.size();
  args.type = static_cast<std::uint32_t>(out.dtype());
  const std::uint64_t strips = ceil_div(args.columns, kernels::kStrip) * args.rows;
  const Tensor* const tensors[] = {&out, &sights, &fields};
  run_kernel(Traversal(tensors, {{strips * box.batches.size(), {0, 0, 0, 1}}}), tensors, args, 2);
}

// The matrix is a Kronecker power of the 4 by 4 one of halves, with -1/2 on its antidiagonal.
void rotate(const Tensor& values, std::int64_t size) {
  for (std::int64_t step = 1; step < size; step *= 4) {
    const Tensor fours = values.view({-1, 4, step});
    const Tensor before = fours.clone();
    const auto term = [&](std::int64_t i) { return before.select(1, i); };
    const Tensor half_sum = mul(add(add(term(0), term(1)), add(term(2), term(3))), 0.5);
    for (std::int64_t i = 0; i < 4; ++i) fours.select(1, i).copy_(sub(half_sum, term(3 - i)));
  }
}

void decode(const Encoding& encoding, const Piece& piece, kernels::DecodeArgs args,
            const Tensor& sights, const Tensor& fields) {
  const Tensor& out = piece.destination;
  args.formula = encoding.formula;
  if (piece.is_direct(encoding)) return launch(args, piece.box, out, sights, fields);
  const bool is_narrow = out.dtype() == DType::Float16 || out.dtype() == DType::BFloat16;
  const Tensor values =
      temporary(piece.box.numel(), is_narrow ? out.dtype() : DType::Float32, out.device());
  if (encoding.rotation == 0) {
    launch(args, piece.box, values, sights, fields);
  } else {
    // The rotated values go through the kernel again, as codes with no scale, to be watched.
    const Tensor rotated = temporary(values.numel(), DType::Float32, out.device());
    launch(args, piece.box, rotated, empty(sights.shape(), sights.dtype(), out.device()), fields);
    rotate(rotated, encoding.rotation);
    std::ranges::fill(args.fields, StoredField().field);
    args.fields[kernels::kCodes].bits = 32;
    args.fields[kernels::kCodes].type = kernels::kFloat32;
    launch(args, {{}, {}, {0, values.numel()}}, values, sights, rotated);
  }
  const Layout& wanted = piece.wanted;
  out.copy_(values.as_strided(wanted.sizes(), wanted.strides(), wanted.offset()));
}

}  // namespace

void WeightDecoder::add(const TensorRequest& request, const Tensor& out, CastFindings* findings) {
  if (out.numel() > 0) weights_.push_back({&request, *request.tensor->encoding, out, findings});
}

std::vector<Tensor> WeightDecoder::read(std::span<const TensorRequest> requests,
                                        const Progress& progress) const {
  return read_tensors(requests, memo_,
                      {.verify = options_.verify, .progress = progress, .lossy_cast = true});
}

// Most indexes only say what the group size does, and decoding is quicker without them.
void WeightDecoder::check_group_indexes() {
  std::vector<TensorRequest> requests;
  std::vector<Weight*> owners;
  for (Weight& weight : weights_) {
    if (const StoredTensor* index = weight.encoding.operands[kernels::kGroupIndex].tensor) {
      requests.push_back({index, {}, Device()});
      owners.push_back(&weight);
    }
  }
  if (requests.empty()) return;
  const std::vector<Tensor> indexes = read(requests, {});
  for (std::size_t i = 0; i < owners.size(); ++i) {
    Encoding& encoding = owners[i]->encoding;
    std::vector<std::int32_t> groups(indexes[i].numel());
    indexes[i].copy_to_host(groups.data());
    const std::uint64_t group_size = encoding.operands[kernels::kScales].field.columns_each;
    bool is_plain = true;
    // compressed-tensors fills an index that it does not use with -1.
    const bool is_unused = std::ranges::count(groups, -1) == std::ssize(groups);
    for (std::size_t column = 0; column < groups.size() && !is_unused; ++column) {
      const auto group = static_cast<std::uint32_t>(groups[column]);
      is_plain = is_plain && column - group * group_size < group_size;
      if (group < encoding.formula.group_count) continue;
      const TensorRequest& request = *owners[i]->request;
      const bool is_unnamed = request.name.empty() && options_.name_of;
      throw CheckpointError(text(
          '\'', shown(is_unnamed ? options_.name_of(*request.tensor) : std::string(request.name)),
          "' cannot be decoded: its group index puts column ", column, " in group ", groups[column],
          ", and it has scales for ", encoding.formula.group_count,
          " groups; download it again, or load it as stored with dequantize=False"));
    }
    if (is_plain) encoding.operands[kernels::kGroupIndex] = {};
  }
}

void WeightDecoder::plan() {
  check_group_indexes();
  for (std::size_t i = 0; i < weights_.size(); ++i) {
    const auto& [request, encoding, out, findings] = weights_[i];
    const kernels::Field& codes = encoding.operands[kernels::kCodes].field;
    const auto most = static_cast<std::int64_t>(round_size(out.device()) / 4 * 8 / codes.bits *
                                                codes.columns_each);
    const Piece whole = piece_of(encoding, indexed(encoding.layout, request->region), out);
    for (Piece& piece : cut_by_codes(encoding, whole, most)) {
      std::uint64_t size = 0;
      for (std::uint32_t k = 0; k < kernels::kFieldCount; ++k) {
        const StoredField& operand = encoding.operands[k];
        if (operand.tensor != nullptr)
          size += padded_size(operand, operand_box(encoding, k, piece.box));
      }
      tasks_.push_back({i, std::move(piece), size});
      total_ += size;
    }
  }
}

void WeightDecoder::run(const Progress& progress) {
  std::map<std::pair<DeviceType, int>, std::vector<const Task*>> by_device;
  for (const Task& task : tasks_) {
    const Device device = task.piece.destination.device();
    by_device[{device.type(), device.index()}].push_back(&task);
  }
  for (const auto& [device, tasks] : by_device)
    run_on({device.first, device.second}, tasks, progress);
  // The total counts the padding between operands, which no read reports.
  if (progress && total_ > 0) progress(total_, total_);
}

// One round's codes are read while a GPU decodes those of the round before.
void WeightDecoder::run_on(Device device, std::span<const Task* const> tasks,
                           const Progress& progress) {
  std::vector<std::span<const Task* const>> rounds;
  std::uint64_t largest = 0;
  for (std::span<const Task* const> rest = tasks; !rest.empty();) {
    std::size_t count = 1;
    std::uint64_t size = rest[0]->size;
    while (count < rest.size() && size + rest[count]->size <= round_size(device)) {
      size += rest[count++]->size;
    }
    rounds.push_back(rest.first(count));
    rest = rest.subspan(count);
    largest = std::max(largest, size);
  }
  std::vector<Storage> scratch;
  while (scratch.size() < (device == Device() || rounds.size() == 1 ? 1 : 2)) {
    scratch.push_back(just_enough(static_cast<std::int64_t>(largest), device));
  }
  const Tensor sights = zeros({std::ssize(weights_), kernels::kSightCount}, DType::UInt8, device);
  for (std::size_t i = 0; i < rounds.size(); ++i) {
    run_round(rounds[i], scratch[i % scratch.size()], sights, progress);
    // Otherwise the wait for this scratch would be for the next round's kernels too.
    if (scratch.size() > 1) Event().record(Stream::current(device));
  }

  // Another library may own a destination, and would not wait for our queued work.
  std::vector<HostAccess> written;
  for (const Task* task : tasks) {
    written.push_back({&task->piece.destination.storage().memory(), Mode::Read});
  }
  wait_for_host(written);
  std::vector<std::array<std::uint8_t, kernels::kSightCount>> seen(weights_.size());
  sights.copy_to_host(seen.data());
  for (std::size_t i = 0; i < weights_.size(); ++i) {
    CastFindings* findings = weights_[i].findings;
    if (findings == nullptr) continue;
    // A slice of tiny values, such as an unused row, is only rounded.
    if (seen[i][kernels::kSawNonZero] != 0 && weights_[i].request->region.empty()) {
      findings->add(CastFindings::kNonZero);
    }
    if (seen[i][kernels::kSawSurvivor] != 0) findings->add(CastFindings::kSurvivor);
    if (seen[i][kernels::kSawOverflow] != 0) findings->add(CastFindings::kOverflow);
  }
}

void WeightDecoder::run_round(std::span<const Task* const> tasks, const Storage& scratch,
                              const Tensor& sights, const Progress& progress) {
  std::vector<TensorRequest> requests;
  std::vector<kernels::DecodeArgs> arguments(tasks.size());
  std::uint64_t used = 0;
  for (std::size_t i = 0; i < tasks.size(); ++i) {
    const Encoding& encoding = weights_[tasks[i]->weight].encoding;
    for (std::uint32_t k = 0; k < kernels::kFieldCount; ++k) {
      const StoredField& operand = encoding.operands[k];
      kernels::Field& field = arguments[i].fields[k] = operand.field;
      if (operand.tensor == nullptr) continue;
      const Box box = operand_box(encoding, k, tasks[i]->piece.box);
      const std::int64_t width = itemsize(operand.tensor->dtype);
      const bool is_batch = operand.tensor->shape.size() == 3;
      // A GPU's threads read interleaved lines side by side, but the cpu's cache cannot hold one.
      const bool transposes = field.interleaves != 0 && scratch.device() == Device();
      if (transposes) field.interleaves = 0;
      const Interval lines = transposes ? box.columns : box.rows;
      const Interval elements = transposes ? box.rows : box.columns;
      field.line_step = elements.size() * width;
      field.batch_step = is_batch ? lines.size() * field.line_step : 0;
      field.offset = used - box.batches.begin * field.batch_step - lines.begin * field.line_step -
                     elements.begin * width;

      Dims shape{box.batches.size(), lines.size(), elements.size()};
      std::vector<Index> region;
      for (const Interval& side : {box.batches, box.rows, box.columns}) {
        region.emplace_back(Slice{side.begin, side.end});
      }
      if (!is_batch) {
        shape.erase(shape.begin());
        region.erase(region.begin());
      }
      const Layout place(shape, Layout(shape).strides(), static_cast<std::int64_t>(used) / width);
      const Tensor landing(scratch, operand.tensor->dtype, place);
      requests.push_back(
          {operand.tensor, {}, transposes ? landing.transpose(-1, -2) : landing, region});
      used += padded_size(operand, box);
    }
  }
  const Progress step = [&](std::uint64_t done, std::uint64_t /*total*/) {
    progress(done_ + std::min(done, used), total_);
  };
  read(requests, progress ? step : Progress());
  done_ += used;

  std::vector<std::pair<std::size_t, Piece>> steps;
  for (std::size_t i = 0; i < tasks.size(); ++i) {
    const Encoding& encoding = weights_[tasks[i]->weight].encoding;
    const Piece& whole = tasks[i]->piece;
    set_limits(arguments[i], whole.destination.dtype());
    for (Piece& piece : cut_by_values(encoding, whole, step_size(encoding, whole))) {
      steps.emplace_back(i, std::move(piece));
    }
  }
  const Tensor fields(scratch, DType::UInt8, Layout({scratch.nbytes()}));
  const std::size_t grain = scratch.device() == Device() ? 1 : steps.size();
  parallel_for(steps.size(), grain, [&](std::size_t begin, std::size_t end) {
    for (const auto& [i, piece] : std::span(steps).subspan(begin, end - begin)) {
      const std::size_t weight = tasks[i]->weight;
      decode(weights_[weight].encoding, piece, arguments[i],
             sights[static_cast<std::int64_t>(weight)], fields);
    }
  });
}

}  // namespace tensorsmith::detail
