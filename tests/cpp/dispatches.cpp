// How work is cut into a GPU's dispatches.
#include <cstring>
#include <numeric>
#include <set>

#include "gpu/plan.h"
#include "support.h"

namespace {

using namespace tensorsmith::detail;
using namespace tensorsmith_kernels;

template <typename Args>
std::vector<Args> pieces_of(const Args& args, const gpu::Limits& limits) {
  std::vector<Args> pieces;
  gpu::plan(args, limits, [&](const gpu::Dispatch& dispatch) {
    CHECK(dispatch.steps <= limits.steps);
    REQUIRE(dispatch.args.size() == sizeof(Args));
    std::memcpy(&pieces.emplace_back(), dispatch.args.data(), sizeof(Args));
  });
  return pieces;
}

template <typename Args>
void run_on_host(const Args& args, void* out, void* a, void* b) {
  const Operands operands{{static_cast<u8*>(out), static_cast<u8*>(a), static_cast<u8*>(b)}};
  for (u32 item = 0; item < args.walk.count; ++item) {
    run_item(operands, args, place_of(args.walk, item));
  }
}

}  // namespace

TEST_CASE("a product in bounded dispatches takes every term once") {
  constexpr u64 kRows = 5;
  constexpr u64 kColumns = 3;
  constexpr u64 kDepth = 700;
  std::vector<i64> a(kRows * kDepth);
  std::vector<i64> b(kDepth * kColumns);
  std::iota(a.begin(), a.end(), -900);
  std::iota(b.begin(), b.end(), 1);
  std::vector<i64> wanted(kRows * kColumns);
  for (u64 i = 0; i < wanted.size(); ++i) {
    for (u64 k = 0; k < kDepth; ++k) {
      wanted[i] += a[i / kColumns * kDepth + k] * b[k * kColumns + i % kColumns];
    }
  }

  const Walk walk{
      wanted.size(), 2, {kColumns, kRows}, {}, {{8, 8 * kColumns}, {0, 8 * kDepth}, {8}}};
  std::vector<i64> out(wanted.size(), 77);
  for (const ProductArgs& piece :
       pieces_of(ProductArgs{walk, kDepth, 8, 8 * kColumns, kInt64, 0}, {512, 256})) {
    CHECK(piece.depth <= 256);
    CHECK(piece.walk.count * piece.depth <= 512);
    run_on_host(piece, out.data(), a.data(), b.data());
  }
  CHECK(out == wanted);
}

TEST_CASE("a scatter in bounded dispatches adds every row once") {
  std::vector<i64> rows(600);
  std::iota(rows.begin(), rows.end(), 0);
  std::vector<i64> indices(rows.size());
  std::vector<i64> wanted(7);
  for (std::size_t i = 0; i < rows.size(); ++i) {
    indices[i] = rows[i] * rows[i] % 7;
    wanted[indices[i]] += rows[i];
  }
  std::vector<i64> out(wanted.size());
  const ScatterArgs args{{1, 1, {1}, {}, {}}, rows.size(), 8, 8, kInt64};
  for (const ScatterArgs& piece : pieces_of(args, {256, 256})) {
    CHECK(piece.rows <= 256);
    run_on_host(piece, out.data(), rows.data(), indices.data());
  }
  CHECK(out == wanted);
}

TEST_CASE("32-bit indices find the same bytes as 64-bit ones, however far a walk reaches") {
  constexpr u64 kFar = 3ULL << 30;
  const Walk walk{60, 3, {3, 5, 4}, {7, 3 * kFar}, {{1, kFar, 6 * kFar}, {2 * kFar, 1, kFar / 2}}};
  std::multiset<std::pair<u64, u64>> wanted;
  for (u64 item = 0; item < walk.count; ++item) {
    const Position<2> position = locate<2>(walk, item);
    wanted.emplace(position.at[0], position.at[1]);
  }
  std::multiset<std::pair<u64, u64>> found;
  for (const CopyArgs& piece : pieces_of(CopyArgs{walk, kInt8, kInt8, 1}, {1 << 20, 256})) {
    for (u32 item = 0; item < piece.walk.count; ++item) {
      const Place place = place_of(piece.walk, item);
      found.emplace(place.at[0], place.at[1]);
    }
  }
  CHECK(found == wanted);
}
