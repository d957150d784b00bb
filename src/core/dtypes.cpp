#include "core/dtypes.h"

#include <algorithm>
#include <array>
#include <ostream>

#include "core/text.h"
#include "kernels/number.h"
#include "tensorsmith/error.h"

namespace tensorsmith {
namespace {

struct Description {
  std::string_view name;
  std::int64_t itemsize;
};

// clang-format off
constexpr std::array<Description, detail::kDTypeCount> kDescriptions = {{
    {"bool", 1}, {"uint8", 1}, {"int8", 1}, {"int16", 2}, {"int32", 4}, {"int64", 8},
    {"uint16", 2}, {"uint32", 4}, {"uint64", 8},
    {"float32", 4}, {"float64", 8}, {"float16", 2}, {"bfloat16", 2},
    {"float8_e4m3fn", 1}, {"float8_e5m2", 1}, {"float8_e4m3fnuz", 1}, {"float8_e5m2fnuz", 1},
    {"float8_e8m0fnu", 1},
    {"complex32", 4}, {"complex64", 8}, {"complex128", 16},
    {"float4_e2m1fn_x2", 1},
    {"bits8", 1}, {"bits16", 2}, {"bits1x8", 1}, {"bits2x4", 1}, {"bits4x2", 1},
    {"qint8", 1}, {"quint8", 1}, {"qint32", 4}, {"quint4x2", 1}, {"quint2x4", 1},
    {"int1", 1}, {"int2", 1}, {"int3", 1}, {"int4", 1}, {"int5", 1}, {"int6", 1}, {"int7", 1},
    {"uint1", 1}, {"uint2", 1}, {"uint3", 1}, {"uint4", 1}, {"uint5", 1}, {"uint6", 1},
    {"uint7", 1},
}};
// clang-format on

static_assert(kDescriptions.back().name == "uint7");
static_assert(detail::kernel_type(DType::Float32) == tensorsmith_kernels::kFloat32);
static_assert(detail::kernel_type(DType::Float8E8M0FNU) == tensorsmith_kernels::kE8M0FNU);

}  // namespace

std::string_view name(DType dtype) { return kDescriptions.at(static_cast<int>(dtype)).name; }

std::int64_t itemsize(DType dtype) { return kDescriptions.at(static_cast<int>(dtype)).itemsize; }

bool is_floating_point(DType dtype) {
  return (dtype >= DType::Float32 && dtype <= DType::Float8E8M0FNU) ||
         dtype == DType::Float4E2M1FNx2;
}

bool is_complex(DType dtype) { return dtype >= DType::Complex32 && dtype <= DType::Complex128; }

std::ostream& operator<<(std::ostream& out, DType dtype) { return out << name(dtype); }

namespace detail {

DType component_type(DType dtype) {
  switch (dtype) {
    case DType::Complex32: return DType::Float16;
    case DType::Complex64: return DType::Float32;
    case DType::Complex128: return DType::Float64;
    default: return dtype;
  }
}

DType promote(DType a, DType b) {
  if (a == b) return a;
  if (a > b) std::swap(a, b);
  const auto is_float8 = [](DType d) { return is_floating_point(d) && itemsize(d) == 1; };
  const bool wide_unsigned = b >= DType::UInt16 && b <= DType::UInt64;
  if (!is_numeric(b) || is_float8(a) || is_float8(b) || wide_unsigned) {
    throw DTypeError(text(a, " and ", b, " have no common dtype; cast one of them with .to()"));
  }
  if (is_complex(b)) {
    const DType component = promote(component_type(a), component_type(b));
    if (component == DType::Float16) return DType::Complex32;
    return component == DType::Float32 ? DType::Complex64 : DType::Complex128;
  }
  if (a == DType::UInt8 && b == DType::Int8) return DType::Int16;
  if (!is_floating_point(a)) return b;
  if (itemsize(a) == itemsize(b)) return DType::Float32;
  return itemsize(a) > itemsize(b) ? a : b;
}

}  // namespace detail
}  // namespace tensorsmith
