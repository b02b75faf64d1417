// Matrix products. A trace shows the alignment that each was given, since the real libraries choose
// their kernels by it.
#include <cublasLt.h>
#include <cublas_v2.h>

#include <array>
#include <bit>
#include <cstring>

#include "machine.h"

using namespace stand_in;

namespace {

constexpr std::uintptr_t kLargestAlignment = 256;

// `batch` products of a rows × depth matrix and a depth × columns one.
struct Product {
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t depth;
  std::int64_t batch;
  cudaDataType type;
};

struct MatrixLayout {
  cudaDataType type;
  std::int64_t rows;
  std::int64_t columns;
  std::int32_t batch = 1;
};

// Of the matrices A to D. It is all that a preference holds here, and all that an algorithm does.
using Alignments = std::array<std::uint32_t, 4>;

MatrixLayout& layout_at(cublasLtMatrixLayout_t handle) {
  return *reinterpret_cast<MatrixLayout*>(handle);
}

double nanos_of(const Product& product) {
  const auto& [rows, columns, depth, batch, type] = product;
  const bool half = type == CUDA_R_16F || type == CUDA_R_16BF;
  const std::int64_t elements = (rows * depth + depth * columns + rows * columns) * batch;
  return compute_nanos(2 * static_cast<double>(rows * columns * batch) * static_cast<double>(depth),
                       static_cast<double>(elements * (half ? 2 : 4)),
                       half ? Precision::kHalf : Precision::kSingle);
}

cublasStatus_t multiply(cublasHandle_t handle, const char* name, const Product& product,
                        std::initializer_list<const void*> matrices) {
  std::uintptr_t address_bits = kLargestAlignment;
  for (const void* matrix : matrices) address_bits |= reinterpret_cast<std::uintptr_t>(matrix);
  const Locked locked;
  launch(stream_of(handle), nanos_of(product), name,
         {{"rows", product.rows},
          {"columns", product.columns},
          {"depth", product.depth},
          {"batch", product.batch},
          {"alignment", std::int64_t{1} << std::countr_zero(address_bits)}});
  return CUBLAS_STATUS_SUCCESS;
}

}  // namespace

extern "C" {

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  *handle = reinterpret_cast<cublasHandle_t>(new LibraryHandle);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  stream_of(handle) = stream;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSgemm(cublasHandle_t handle, cublasOperation_t, cublasOperation_t, int rows,
                           int columns, int depth, const float*, const float* a, int,
                           const float* b, int, const float*, float* c, int) {
  return multiply(handle, "cublasSgemm", {rows, columns, depth, 1, CUDA_R_32F}, {a, b, c});
}

cublasStatus_t cublasSgemmStridedBatched(cublasHandle_t handle, cublasOperation_t,
                                         cublasOperation_t, int rows, int columns, int depth,
                                         const float*, const float* a, int, long long,
                                         const float* b, int, long long, const float*, float* c,
                                         int, long long, int batch) {
  return multiply(handle, "cublasSgemmStridedBatched", {rows, columns, depth, batch, CUDA_R_32F},
                  {a, b, c});
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t, cublasOperation_t, int rows,
                            int columns, int depth, const void*, const void* a, cudaDataType type,
                            int, const void* b, cudaDataType, int, const void*, void* c,
                            cudaDataType, int, cublasComputeType_t, cublasGemmAlgo_t) {
  return multiply(handle, "cublasGemmEx", {rows, columns, depth, 1, type}, {a, b, c});
}

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t,
                                          cublasOperation_t, int rows, int columns, int depth,
                                          const void*, const void* a, cudaDataType type, int,
                                          long long, const void* b, cudaDataType, int, long long,
                                          const void*, void* c, cudaDataType, int, long long,
                                          int batch, cublasComputeType_t, cublasGemmAlgo_t) {
  return multiply(handle, "cublasGemmStridedBatchedEx", {rows, columns, depth, batch, type},
                  {a, b, c});
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  *handle = stateless<cublasLtHandle_t>();
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* handle, cublasComputeType_t,
                                        cudaDataType) {
  *handle = stateless<cublasLtMatmulDesc_t>();
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* handle, cudaDataType type,
                                          std::uint64_t rows, std::uint64_t columns, std::int64_t) {
  *handle = reinterpret_cast<cublasLtMatrixLayout_t>(
      new MatrixLayout{type, static_cast<std::int64_t>(rows), static_cast<std::int64_t>(columns)});
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t handle) {
  delete reinterpret_cast<MatrixLayout*>(handle);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t handle,
                                                cublasLtMatrixLayoutAttribute_t which,
                                                const void* value, std::size_t) {
  if (which == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT) {
    layout_at(handle).batch = *static_cast<const std::int32_t*>(value);
  }
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* handle) {
  *handle = reinterpret_cast<cublasLtMatmulPreference_t>(new Alignments{});
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t handle) {
  delete reinterpret_cast<Alignments*>(handle);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t handle,
                                                    cublasLtMatmulPreferenceAttributes_t which,
                                                    const void* value, std::size_t) {
  if (which >= CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES &&
      which <= CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES) {
    Alignments& alignments = *reinterpret_cast<Alignments*>(handle);
    alignments[which - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES] =
        *static_cast<const std::uint32_t*>(value);
  }
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatmulPreference_t preference, int,
                                              cublasLtMatmulHeuristicResult_t* results,
                                              int* count) {
  *results = {};
  std::memcpy(results->algo.data, preference, sizeof(Alignments));
  *count = 1;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t, const void*, const void*,
                              cublasLtMatrixLayout_t a_layout, const void*, cublasLtMatrixLayout_t,
                              const void*, const void*, cublasLtMatrixLayout_t, void*,
                              cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void*, std::size_t,
                              cudaStream_t stream) {
  const MatrixLayout& a = layout_at(a_layout);
  const MatrixLayout& d = layout_at(d_layout);
  // A may be transposed, so the depth is whichever of its sides D does not share.
  const Product product{d.rows, d.columns, a.rows == d.rows ? a.columns : a.rows, d.batch, a.type};
  Alignments alignments{};
  if (algorithm) std::memcpy(alignments.data(), algorithm->data, sizeof(Alignments));
  const Locked locked;
  launch(stream, nanos_of(product), "cublasLtMatmul",
         {{"rows", product.rows},
          {"columns", product.columns},
          {"depth", product.depth},
          {"batch", product.batch},
          {"alignment_a", alignments[0]},
          {"alignment_b", alignments[1]},
          {"alignment_c", alignments[2]},
          {"alignment_d", alignments[3]}});
  return CUBLAS_STATUS_SUCCESS;
}

}  // extern "C"
