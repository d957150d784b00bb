// Breaks each rule of the simulator in a child process, which must die with that rule's message.
#import <MetalPerformanceShadersGraph/MetalPerformanceShadersGraph.h>
#include <doctest/doctest.h>
#include <metal_sim.h>
#include <sys/wait.h>
#include <unistd.h>

#include <functional>
#include <string>
#include <thread>

#include "core/backend.h"
#include "graphs.h"
#include "pipelines.h"
#include "threadgroups.h"

namespace {

using namespace tensorsmith::detail;

struct Gpu {
  id<MTLDevice> device = MTLCopyAllDevices()[0];
  id<MTLCommandQueue> queue = [device newCommandQueue];
  id<MTLCommandBuffer> commands = [queue commandBuffer];
  id<MTLBuffer> buffer = [device newBufferWithLength:64 options:MTLResourceStorageModeShared];

  void fill(NSUInteger offset, NSUInteger size) const {
    id<MTLBlitCommandEncoder> blit = [commands blitCommandEncoder];
    [blit fillBuffer:buffer range:NSMakeRange(offset, size) value:1];
    [blit endEncoding];
  }
  void copy(NSUInteger from, NSUInteger to, NSUInteger size) const {
    [[commands blitCommandEncoder] copyFromBuffer:buffer
                                     sourceOffset:from
                                         toBuffer:buffer
                                destinationOffset:to
                                             size:size];
  }
  void finish() const {
    [commands commit];
    [commands waitUntilCompleted];
  }
  id<MTLLibrary> compile(const char* source, MTLCompileOptions* options,
                         NSError** error = nullptr) const {
    return [device newLibraryWithSource:[NSString stringWithUTF8String:source]
                                options:options
                                  error:error];
  }

  // Fills four bytes at `offset` with the real kernel, after `alter` has had its way.
  void run_kernel(std::uint64_t offset,
                  const std::function<void(id<MTLComputeCommandEncoder>)>& alter,
                  NSUInteger groups = 1, NSUInteger group = 1) const {
    const kernels::FillArgs args{{1, 1, {1}, {offset}, {}}, 4, {}, 4};
    id<MTLComputeCommandEncoder> encoder = [commands computeCommandEncoder];
    [encoder setComputePipelineState:metal::Pipelines(device).get(gpu::Kernel::fill_runs)];
    [encoder setBytes:&args length:sizeof args atIndex:metal::kArgsIndex];
    if (alter) {
      for (NSUInteger i = 0; i < metal::kArgsIndex; ++i)
        [encoder setBuffer:buffer offset:0 atIndex:i];
      alter(encoder);
    }
    [encoder dispatchThreadgroups:MTLSizeMake(groups, 1, 1)
            threadsPerThreadgroup:MTLSizeMake(group, 1, 1)];
    [encoder endEncoding];
    finish();
  }
};

void as_it_is(id<MTLComputeCommandEncoder> /*encoder*/) {}

MPSGraphTensor* placeholder(const std::vector<std::int64_t>& sizes,
                            MPSDataType type = MPSDataTypeFloat32) {
  return [[MPSGraph new] placeholderWithShape:metal::shape_of(sizes) dataType:type name:nil];
}

void multiply(MPSGraphTensor* a, MPSGraphTensor* b) {
  [[MPSGraph new] matrixMultiplicationWithPrimaryTensor:a secondaryTensor:b name:nil];
}

metal_sim::Thread swap_lanes(unsigned lane, bool with_barrier, std::vector<int>& seen) {
  auto& shared = metal_sim::threadgroup_array<int[2]>();
  shared[lane] = static_cast<int>(lane);
  if (with_barrier) co_await std::suspend_always();
  seen.push_back(shared[1 - lane]);
}

// What a child printed, and whether it lived.
std::string outcome_of(const std::function<void(Gpu&)>& misuse) {
  int ends[2];
  REQUIRE(pipe(ends) == 0);
  const pid_t child = fork();
  if (child == 0) {
    dup2(ends[1], STDERR_FILENO);
    for (const int fatal : {SIGABRT, SIGSEGV}) signal(fatal, SIG_DFL);
    @autoreleasepool {
      Gpu gpu;
      misuse(gpu);
    }
    _exit(0);
  }
  close(ends[1]);
  std::string output;
  for (char c = 0; read(ends[0], &c, 1) == 1;) output += c;
  close(ends[0]);
  int status = 0;
  waitpid(child, &status, 0);
  return output + (status == 0 ? "lived" : "died");
}

void expect(const char* message, const std::function<void(Gpu&)>& misuse) {
  const std::string outcome = outcome_of(misuse);
  CHECK_MESSAGE((outcome.find(message) != std::string::npos && outcome.ends_with("died")),
                std::string(message), ": ", outcome);
}

}  // namespace

TEST_CASE("right use lives, with work deferred and new memory poisoned") {
  CHECK(outcome_of([](Gpu& gpu) {
          const auto* bytes = static_cast<const std::uint8_t*>(gpu.buffer.contents);
          gpu.fill(0, 4);
          [gpu.commands commit];
          usleep(20'000);
          if (bytes[0] == 0 || bytes[0] == 1) abort();
          [gpu.commands waitUntilCompleted];
          if (bytes[0] != 1) abort();
        }) == "lived");
  CHECK(outcome_of([](Gpu& gpu) { gpu.run_kernel(4, as_it_is); }) == "lived");
}

TEST_CASE("buffers and blits") {
  expect("multiple of 4", [](Gpu& gpu) { gpu.fill(1, 4); });
  expect("multiple of 4", [](Gpu& gpu) { gpu.fill(0, 3); });
  expect("multiple of 4", [](Gpu& gpu) { gpu.copy(0, 18, 4); });
  expect("length 0", [](Gpu& gpu) { gpu.fill(0, 0); });
  expect("outside its buffer", [](Gpu& gpu) { gpu.fill(4, 64); });
  expect("4 GiB or more", [](Gpu& gpu) { gpu.fill(0, 1UL << 32); });
  expect("overlap", [](Gpu& gpu) { gpu.copy(0, 4, 8); });
  expect("length 0",
         [](Gpu& gpu) { [gpu.device newBufferWithLength:0 options:MTLResourceStorageModeShared]; });
  expect("maxBufferLength", [](Gpu& gpu) {
    [gpu.device newBufferWithLength:1UL << 40 options:MTLResourceStorageModeShared];
  });
  expect("tracked Shared", [](Gpu& gpu) {
    [gpu.device newBufferWithLength:4 options:MTLResourceStorageModePrivate];
  });
}

TEST_CASE("encoders and command buffers") {
  expect("still open", [](Gpu& gpu) {
    [gpu.commands computeCommandEncoder];
    gpu.fill(0, 4);
  });
  expect("still open", [](Gpu& gpu) {
    [gpu.commands blitCommandEncoder];
    gpu.finish();
  });
  expect("released before endEncoding", [](Gpu& gpu) { [gpu.commands blitCommandEncoder]; });
  const auto after_commit = [](const char* message, const std::function<void(Gpu&)>& misuse) {
    expect(message, [&](Gpu& gpu) {
      gpu.finish();
      misuse(gpu);
    });
  };
  after_commit("after its commit", [](Gpu& gpu) { gpu.finish(); });
  after_commit("after its commit", [](Gpu& gpu) { gpu.fill(0, 4); });
  after_commit("handler was added", [](Gpu& gpu) {
    [gpu.commands addCompletedHandler:^(id<MTLCommandBuffer>){
    }];
  });
  expect("uncommitted command buffer", [](Gpu& gpu) { [gpu.commands waitUntilCompleted]; });
  expect("64 uncommitted", [](Gpu& gpu) {
    for (int i = 0; i < 64; ++i) [gpu.queue commandBuffer];
  });
  expect("nothing will signal", [](Gpu& gpu) {
    [gpu.commands encodeWaitForEvent:[gpu.device newSharedEvent] value:1];
    gpu.finish();
  });
  expect("never read", [](Gpu& gpu) {
    metal_sim_fail_command_buffer(0);
    gpu.finish();
  });
  expect("no pool", [](Gpu& gpu) { std::thread([&] { [gpu.queue commandBuffer]; }).join(); });
  expect("forked child", [](Gpu& gpu) {
    int status = 0;
    if (fork() == 0) gpu.finish();
    wait(&status);
    _exit(status != 0 ? 1 : 0);
  });
}

TEST_CASE("shaders and dispatches") {
  expect("fast math",
         [](Gpu& gpu) { gpu.compile(metal::shader_source("fill"), [MTLCompileOptions new]); });
  expect("macOS 15", [](Gpu&) {
    metal_sim_set_macos_version(13, 0);
    [MTLCompileOptions new].mathMode = MTLMathModeSafe;
  });
  expect("file not found", [](Gpu& gpu) {
    MTLCompileOptions* exact = [MTLCompileOptions new];
    exact.mathMode = MTLMathModeSafe;
    exact.mathFloatingPointFunctions = MTLMathFloatingPointFunctionsPrecise;
    NSError* error = nil;
    if (gpu.compile("#include \"local.h\"", exact, &error) != nil) return;
    fputs(metal::message_of(error).c_str(), stderr);
    abort();
  });
  expect("not bound", [](Gpu& gpu) { gpu.run_kernel(0, nullptr); });
  expect("cut to 32 bits", [](Gpu& gpu) { gpu.run_kernel(0, as_it_is, 1UL << 32); });
  expect("maxTotalThreadsPerThreadgroup", [](Gpu& gpu) { gpu.run_kernel(0, as_it_is, 1, 257); });
  expect("misaligned access", [](Gpu& gpu) { gpu.run_kernel(2, as_it_is); });
  expect("past the end", [](Gpu& gpu) { gpu.run_kernel(64, as_it_is); });
  expect("before a buffer", [](Gpu& gpu) { gpu.run_kernel(-32, as_it_is); });
  expect("", [](Gpu& gpu) {
    gpu.buffer = [gpu.device newBufferWithLength:16384 options:MTLResourceStorageModeShared];
    gpu.run_kernel(16384, as_it_is);
  });
  expect("less than 4 KB", [](Gpu& gpu) {
    gpu.run_kernel(0, [](auto encoder) { [encoder setBytes:"" length:4096 atIndex:1]; });
  });
  expect("not aligned", [](Gpu& gpu) {
    id<MTLBuffer> args = [gpu.device newBufferWithLength:1024 options:MTLResourceStorageModeShared];
    gpu.run_kernel(
        0, [&](auto encoder) { [encoder setBuffer:args offset:4 atIndex:metal::kArgsIndex]; });
  });
}

TEST_CASE("threadgroups") {
  // Each of two threads reads what the other wrote.
  const auto swap = [](bool with_barrier) {
    std::vector<int> seen;
    metal_sim::run_grid({2, 2}, [&](unsigned /*group*/, unsigned lane) {
      return swap_lanes(lane, with_barrier, seen);
    });
    return seen;
  };
  CHECK(swap(true) == std::vector{0, 1, 1, 0});
  CHECK(swap(false) == std::vector{-1, 1, -1, 0});
  expect("only some threads", [](Gpu&) {
    std::vector<int> seen;
    metal_sim::run_grid({1, 2},
                        [&](unsigned, unsigned lane) { return swap_lanes(lane, lane == 0, seen); });
  });
  expect("32 KiB", [](Gpu&) { metal_sim::threadgroup_array<char[32769]>(); });
}

TEST_CASE("graphs") {
  expect("empty tensor", [](Gpu&) { placeholder({2, 0}); });
  expect("more than 16", [](Gpu&) { placeholder(std::vector<std::int64_t>(17, 1)); });
  expect("2^32 bytes", [](Gpu&) { placeholder({1 << 15, 1 << 15}); });
  expect("no bfloat16", [](Gpu&) {
    metal_sim_set_macos_version(13, 6);
    placeholder({1}, MPSDataTypeBFloat16);
  });
  const auto wide_product = [](long minor, MPSDataType type) {
    return [=](Gpu&) {
      metal_sim_set_macos_version(14, minor);
      multiply(placeholder({1025, 1}, type), placeholder({1, 32769}, type));
    };
  };
  expect("before macOS 14.4", wide_product(3, MPSDataTypeFloat32));
  CHECK(outcome_of(wide_product(4, MPSDataTypeFloat32)) == "lived");
  expect("bfloat16 product this wide", wide_product(4, MPSDataTypeBFloat16));
  expect("before macOS 14.4", [](Gpu&) {
    metal_sim_set_macos_version(14, 3);
    MPSGraphLSTMDescriptor* descriptor = [MPSGraphLSTMDescriptor descriptor];
    descriptor.produceCell = descriptor.training = YES;
    [[MPSGraph new] LSTMWithSourceTensor:placeholder({1, 1, 32769})
                         recurrentWeight:placeholder({4, 1})
                             inputWeight:placeholder({4, 32769})
                                    bias:placeholder({4})
                               initState:placeholder({1, 1})
                                initCell:placeholder({1, 1})
                              descriptor:descriptor
                                    name:nil];
  });
  expect("different types", [](Gpu&) {
    multiply(placeholder({1, 2, 2}), placeholder({1, 2, 2}, MPSDataTypeFloat16));
  });
  expect("M1 and M2",
         [](Gpu&) { multiply(placeholder({1, 16, 32767}), placeholder({1, 32767, 16})); });
  expect("too small", [](Gpu& gpu) {
    static_cast<void>([[MPSGraphTensorData alloc] initWithMTLBuffer:gpu.buffer
                                                              shape:metal::shape_of({17})
                                                           dataType:MPSDataTypeFloat32]);
  });
  expect("optimisation level", [](Gpu& gpu) {
    [[MPSGraph new]
        encodeToCommandBuffer:[MPSCommandBuffer commandBufferWithCommandBuffer:gpu.commands]
                        feeds:nil
             targetOperations:nil
            resultsDictionary:nil
          executionDescriptor:nil];
  });
}
