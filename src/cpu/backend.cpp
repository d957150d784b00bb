#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <cstring>
#include <limits>

#include "core/backend.h"
#include "core/checked.h"
#include "core/parallel.h"
#include "core/text.h"
#include "cpu/kernels.h"

namespace tensorsmith::detail {
namespace {

class Moment final : public Fence {
 public:
  bool done() override { return true; }
  void wait() override {}
  std::optional<std::string> failure() override { return std::nullopt; }
  double seconds_since(Fence& start) override {
    return std::chrono::duration<double>(time_ - static_cast<Moment&>(start).time_).count();
  }

 private:
  std::chrono::steady_clock::time_point time_ = std::chrono::steady_clock::now();
};

// Stateless, so any number of threads may use one at once.
class CpuQueue final : public Queue {
 public:
  void fill_bytes(Address out, std::uint64_t size, std::uint8_t value) override {
    parallel_for(size, 256 * kKiB, [&](std::uint64_t begin, std::uint64_t end) {
      std::memset(flat_pointer(out.offset + begin), value, end - begin);
    });
  }

  void copy_bytes(Address out, Address in, std::uint64_t size) override {
    parallel_for(size, 128 * kKiB, [&](std::uint64_t begin, std::uint64_t end) {
      std::memcpy(flat_pointer(out.offset + begin), flat_pointer(in.offset + begin), end - begin);
    });
  }

  void fill(void* /*out*/, const kernels::FillArgs& args) override { cpu::fill(args); }
  void copy(void* /*out*/, void* /*in*/, const kernels::CopyArgs& args) override {
    cpu::copy(args);
  }
  void transpose(void* /*out*/, void* /*in*/, const kernels::TransposeArgs& args) override {
    cpu::transpose(args);
  }
  void compute(const Buffers& /*buffers*/, const ComputeArgs& args) override { cpu::compute(args); }
  void call(const Call& call) override { cpu::multiply(call); }

  std::shared_ptr<Fence> submit(bool /*timed*/) override { return std::make_shared<Moment>(); }
  void wait_for(Fence& /*fence*/) override {}
};

std::uint64_t mapped_size(std::uint64_t size) { return round_up(size, sysconf(_SC_PAGESIZE)); }

// Faulting in small pages costs more than reading the file that fills them.
void* map_huge_pages(std::uint64_t size) {
  size = mapped_size(size);
  void* mapped =
      mmap(nullptr, size + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  const std::uint64_t begin = flat_address(mapped).offset;
  const std::uint64_t aligned = round_up(begin, kHugePage);
  if (aligned > begin) munmap(mapped, aligned - begin);
  munmap(flat_pointer(aligned + size), begin + kHugePage - aligned);
#ifdef MADV_HUGEPAGE
  madvise(flat_pointer(aligned), size, MADV_HUGEPAGE);
#endif
  return flat_pointer(aligned);
}

class CpuBackend final : public Backend {
 public:
  Traits traits() const override {
    constexpr std::uint64_t kUnlimited = std::numeric_limits<std::int64_t>::max();
    return {.name = text("CPU, ", usable_cores(), usable_cores() == 1 ? " thread" : " threads"),
            .asynchronous = false,
            .byte_alignment = 1,
            .max_buffer_size = kUnlimited,
            .advised_memory = kUnlimited,
            .memory_limit = kUnlimited,
            .tile_edge = cpu::kTileEdge};
  }

  std::optional<Buffer> allocate(std::uint64_t size) override {
    void* data = nullptr;
    if (size >= kHugePage) {
      data = map_huge_pages(size);
    } else if (posix_memalign(&data, 64, size) != 0) {
      data = nullptr;
    }
    if (data == nullptr) return std::nullopt;
    return Buffer{flat_address(data), static_cast<std::byte*>(data), size};
  }

  void release(const Buffer& buffer) noexcept override {
    if (buffer.size >= kHugePage) {
      munmap(buffer.host, mapped_size(buffer.size));
    } else {
      std::free(buffer.host);
    }
  }

  Foreign adopt(void* handle) override {
    return {{flat_address(handle), static_cast<std::byte*>(handle), 0}};
  }

  bool offers(const Call& call) override { return cpu::has_blas_for(call); }

  std::unique_ptr<Queue> make_queue(std::uint32_t /*index*/) override {
    return std::make_unique<CpuQueue>();
  }
};

}  // namespace

Driver cpu_driver() {
  return {[] { return Driver::Census{1, {}}; },
          [](int) -> std::unique_ptr<Backend> { return std::make_unique<CpuBackend>(); }};
}

}  // namespace tensorsmith::detail
