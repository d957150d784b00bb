#include "core/parallel.h"
#include "core/shared_library.h"
#include "cpu/kernels.h"

namespace tensorsmith::detail::cpu {
namespace {

constexpr int kRowMajor = 101;
constexpr int kAsStored = 111;
constexpr int kTransposed = 112;

template <typename T>
using Gemm = void (*)(int order, int transpose_a, int transpose_b, int m, int n, int k, T alpha,
                      const T* a, int lda, const T* b, int ldb, T beta, T* c, int ldc);

struct Blas {
  Gemm<float> single;
  Gemm<double> wide;
};

// OpenBLAS counts the cores itself, knowing neither our setting nor a cgroup's quota.
void limit_threads(void* library) {
  const auto get = reinterpret_cast<int (*)()>(
      find_symbol(library, {"scipy_openblas_get_num_threads", "openblas_get_num_threads"}));
  const auto set = reinterpret_cast<void (*)(int)>(
      find_symbol(library, {"scipy_openblas_set_num_threads", "openblas_set_num_threads"}));
  const auto most = static_cast<int>(usable_cores());
  if (get != nullptr && set != nullptr && get() > most) set(most);
}

const Blas& blas() {
  static const Blas loaded = [] {
    void* library = open_library({"/System/Library/Frameworks/Accelerate.framework/Accelerate",
                                  "libscipy_openblas.so", "libopenblas.so.0", "libblas.so.3"});
    limit_threads(library);
    return Blas{
        reinterpret_cast<Gemm<float>>(find_symbol(library, {"scipy_cblas_sgemm", "cblas_sgemm"})),
        reinterpret_cast<Gemm<double>>(find_symbol(library, {"scipy_cblas_dgemm", "cblas_dgemm"}))};
  }();
  return loaded;
}

template <typename T>
void multiply_with(Gemm<T> gemm, const Call& call) {
  const Array& a = call.inputs[0];
  const Array& b = call.inputs[1];
  const Array& out = call.outputs[0];
  const auto narrow = [](std::int64_t value) { return static_cast<int>(value); };
  for (std::int64_t i = 0; i < out.sizes[0]; ++i) {
    const auto matrix = [&](const Array& array) {
      return flat_pointer<T>(array.address.offset) + i * array.strides[0];
    };
    gemm(kRowMajor, a.is_transposed() ? kTransposed : kAsStored,
         b.is_transposed() ? kTransposed : kAsStored, narrow(out.sizes[1]), narrow(out.sizes[2]),
         narrow(a.sizes[2]), 1, matrix(a), narrow(a.leading_dimension()), matrix(b),
         narrow(b.leading_dimension()), call.routine == Routine::AddProduct ? 1 : 0, matrix(out),
         narrow(out.sizes[2]));
  }
}

}  // namespace

bool has_blas_for(const Call& call) {
  const DType dtype = call.outputs[0].dtype;
  return suits_blas(call) && ((dtype == DType::Float32 && blas().single != nullptr) ||
                              (dtype == DType::Float64 && blas().wide != nullptr));
}

void multiply(const Call& call) {
  if (call.outputs[0].dtype == DType::Float32) return multiply_with(blas().single, call);
  multiply_with(blas().wide, call);
}

}  // namespace tensorsmith::detail::cpu
