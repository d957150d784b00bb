// The Metal back end under injected faults.
#include <metal_sim.h>

#include <thread>

#include "core/runtime.h"
#include "support.h"

TEST_CASE("a caller's own kernel gets the buffer, the offset and finished data") {
  const ts::Tensor row = ts::full({2, 3}, 7, ts::DType::Float32, "mps")[1];
  const ts::MetalBuffer native = ts::metal_buffer(row);
  auto* first = static_cast<float*>(metal_sim_buffer_contents(native.buffer)) + native.offset / 4;
  CHECK(first[0] == 7);
  first[2] = 1;
  CHECK(values_of(row) == Values{7, 7, 1});
}

TEST_CASE("a product that would hold the GPU too long, or overflow MPSGraph's arrays, is halved") {
  using ts::detail::ProductSide;
  const auto side_of = [](ts::detail::ProductShape shape) {
    return ts::detail::Runtime::of("mps").backend->side_to_halve(shape, ts::DType::Float16);
  };
  CHECK((side_of({1, 4096, 8192, 8192}) == std::nullopt));
  CHECK((side_of({1, 8192, 8192, 8192}) == ProductSide::Rows));
  CHECK((side_of({2, 4096, 8192, 8192}) == ProductSide::Batch));
  CHECK((side_of({1, 1, 8192, 131072}) == ProductSide::Columns));
}

TEST_CASE("failures are reported, and leak no Objective-C object on any thread") {
  const auto fail_and_recover = [] {
    const ts::Tensor x = counting({2, 2}, "mps");
    ts::synchronize("mps");
    metal_sim_fail_command_buffer(0);
    CHECK_THROWS_WITH_AS(ts::matmul(x, x)[0][0].item(), doctest::Contains("Simulated GPU fault"),
                         ts::Error);
    const ts::Tensor large = ts::ones({600, 600}, ts::DType::Float32, "mps");
    metal_sim_fail_allocations(0, 2);
    CHECK_THROWS_AS(ts::matmul(large.narrow(0, 1, 599), large[0]), ts::OutOfMemoryError);
    metal_sim_fail_allocations(0, 0);
    CHECK(values_of(ts::matmul(x, x)) == Values{2, 3, 6, 11});
  };
  const auto live_afterwards = [&] {
    for (int i = 0; i < 3; ++i) std::thread(fail_and_recover).join();
    ts::synchronize("mps");
    ts::empty_cache("mps");
    metal_sim_drain();
    return metal_sim_live_objects();
  };
  const long first = live_afterwards();
  CHECK(live_afterwards() == first);
}
