// NumPy's pickled arrays and scalars, where they hold numbers that a tensor can.
#pragma once

#include <optional>

#include "io/catalog/catalog.h"
#include "tensorsmith/scalar.h"

namespace tensorsmith::detail {

enum class NumpyMaker : std::uint8_t { None, DType, Scalar, Reconstruct, FromBuffer };
NumpyMaker numpy_maker(std::string_view path);

/// A tensor over the bytes in the pickle, or null.
StoredTensor* array_as_tensor(const Object& array, Catalog& catalog);
/// What an array of Python objects holds: a list of them.
std::optional<Node> objects_in_array(const Object& array);

struct NumpyScalar {
  DType dtype;
  Scalar value;
};
/// If it is a real number.
std::optional<NumpyScalar> numpy_scalar(const Object& scalar);

}  // namespace tensorsmith::detail
