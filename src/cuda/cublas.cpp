#include "cuda/cublas.h"

#include <library_types.h>

#include "core/shared_library.h"
#include "cuda/check.h"

namespace tensorsmith::detail::cuda {
namespace {

// cuBLAS's headers are a package apart from nvcc's, so its stable ABI is declared here.
constexpr int kCompute32F = 68;
constexpr int kCompute64F = 70;
constexpr int kDefaultAlgorithm = -1;
constexpr int kAllocationFailed = 3;

struct Api {
  int (*create)(void** handle);
  int (*set_stream)(void* handle, cudaStream_t stream);
  int (*gemm)(void* handle, int transpose_a, int transpose_b, int m, int n, int k,
              const void* alpha, const void* a, cudaDataType a_type, int lda, long long a_step,
              const void* b, cudaDataType b_type, int ldb, long long b_step, const void* beta,
              void* c, cudaDataType c_type, int ldc, long long c_step, int batch, int compute,
              int algorithm);
};

const Api& api() {
  static const Api loaded = [] {
    // cuBLAS 13 loads on an older driver, and then cannot start.
    int driver = 0;
    cudaDriverGetVersion(&driver);
    const bool runs_13 = driver >= 13000;
    void* library = runs_13 ? open_library({"libcublas.so.13", "libcublas.so.12"})
                            : open_library({"libcublas.so.12"});
    const Api found{
        reinterpret_cast<decltype(Api::create)>(find_symbol(library, {"cublasCreate_v2"})),
        reinterpret_cast<decltype(Api::set_stream)>(find_symbol(library, {"cublasSetStream_v2"})),
        reinterpret_cast<decltype(Api::gemm)>(
            find_symbol(library, {"cublasGemmStridedBatchedEx"}))};
    if (found.create != nullptr && found.set_stream != nullptr && found.gemm != nullptr)
      return found;
    throw Error(text("matrix products on cuda need cuBLAS ",
                     runs_13 ? "12 or 13" : "12 with this driver",
                     ", which was not found; run `pip install ",
                     runs_13 ? "nvidia-cublas" : "nvidia-cublas-cu12",
                     "`, or add the folder of libcublas.so to LD_LIBRARY_PATH"));
  }();
  return loaded;
}

void check_status(int status) {
  if (status == kAllocationFailed) {
    throw OutOfMemoryError("cuBLAS ran out of memory; free some tensors and call empty_cache");
  }
  if (status != 0) throw Error(text("cuBLAS failed with status ", status));
}

cudaDataType data_type_of(DType dtype) {
  if (dtype == DType::Float16) return CUDA_R_16F;
  if (dtype == DType::BFloat16) return CUDA_R_16BF;
  return dtype == DType::Float32 ? CUDA_R_32F : CUDA_R_64F;
}

}  // namespace

bool Cublas::offers(const Call& call) {
  if (!suits_blas(call)) return false;
  api();
  return true;
}

void Cublas::multiply(const Call& call) {
  if (handle_ == nullptr) {
    check_status(api().create(&handle_));
    check_status(api().set_stream(handle_, stream_));
  }
  // cuBLAS is column-major, so it is given the product of the transposes, in reverse order.
  const Array& a = call.inputs[1];
  const Array& b = call.inputs[0];
  const Array& out = call.outputs[0];
  const bool wide = out.dtype == DType::Float64;
  const auto number = [&](int value) -> const void* {
    static constexpr float kFloats[] = {0, 1};
    static constexpr double kDoubles[] = {0, 1};
    if (wide) return &kDoubles[value];
    return &kFloats[value];
  };
  const auto narrow = [](std::int64_t value) { return static_cast<int>(value); };
  const cudaDataType type = data_type_of(out.dtype);
  check_status(api().gemm(
      handle_, a.is_transposed() ? 1 : 0, b.is_transposed() ? 1 : 0, narrow(out.sizes[2]),
      narrow(out.sizes[1]), narrow(b.sizes[2]), number(1), flat_pointer(a.address.offset), type,
      narrow(a.leading_dimension()), a.strides[0], flat_pointer(b.address.offset), type,
      narrow(b.leading_dimension()), b.strides[0],
      number(call.routine == Routine::AddProduct ? 1 : 0), flat_pointer(out.address.offset), type,
      narrow(out.sizes[2]), out.sizes[1] * out.sizes[2], narrow(out.sizes[0]),
      wide ? kCompute64F : kCompute32F, kDefaultAlgorithm));
}

}  // namespace tensorsmith::detail::cuda
