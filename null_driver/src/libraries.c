// cuBLAS and cuDNN, which accept every problem, offer one algorithm for it, and need no workspace.
#include <cublasLt.h>
#include <cublas_v2.h>
#include <cudnn.h>
#include <string.h>

#include "null_driver.h"

cublasStatus_t cublasCreate(cublasHandle_t *handle) ANSWER(*handle = new_handle())
cublasStatus_t cublasGetMathMode(cublasHandle_t handle, cublasMath_t *mode) ANSWER(*mode = CUBLAS_DEFAULT_MATH)
cublasStatus_t cublasGetPointerMode(cublasHandle_t handle, cublasPointerMode_t *mode)
    ANSWER(*mode = CUBLAS_POINTER_MODE_HOST)
cublasStatus_t cublasLtCreate(cublasLtHandle_t *handle) ANSWER(*handle = new_handle())
cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t *preference) ANSWER(*preference = new_handle())
cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t *matmul, cublasComputeType_t compute, cudaDataType scale)
    ANSWER(*matmul = new_handle())
cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t *layout, cudaDataType type, uint64_t rows,
                                          uint64_t columns, int64_t stride) ANSWER(*layout = new_handle())

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t matmul,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t results[], int *found) {
    results[0] = (cublasLtMatmulHeuristicResult_t){0};
    *found = 1;
    return CUBLAS_STATUS_SUCCESS;
}

cudnnStatus_t cudnnCreate(cudnnHandle_t *handle) ANSWER(*handle = new_handle())
cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type, cudnnBackendDescriptor_t *descriptor)
    ANSWER(*descriptor = new_handle())

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan, cudnnBackendDescriptor_t tensors)
    ANSWER(log_call("launch\tcuDNN graph\n"))

// A list of descriptors has one entry, which the caller has made. A number is 0, and any other list is empty.
cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t const descriptor, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t wanted, int64_t *found,
                                       void *elements) {
    bool is_number = (type == CUDNN_TYPE_INT32 || type == CUDNN_TYPE_INT64) && wanted == 1;
    bool has_one = is_number || name == CUDNN_ATTR_ENGINEHEUR_RESULTS || name == CUDNN_ATTR_ENGINECFG_ENGINE;
    if (is_number) memset(elements, 0, type == CUDNN_TYPE_INT32 ? sizeof(int32_t) : sizeof(int64_t));
    if (found) *found = has_one;
    return CUDNN_STATUS_SUCCESS;
}
