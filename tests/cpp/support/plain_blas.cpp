// The example's one BLAS routine in plain loops, so that a packed gpu-check needs no OpenBLAS.

#include <cblas.h>

#include <cstdlib>
#include <vector>

extern "C" void cblas_sgemm(CBLAS_ORDER order, CBLAS_TRANSPOSE a_as, CBLAS_TRANSPOSE b_as, int rows,
                            int columns, int depth, float scale, const float* a, int a_stride,
                            const float* b, int b_stride, float keep, float* out, int stride) {
  if (order != CblasRowMajor) std::abort();
  const auto at = [](const float* values, int stride, CBLAS_TRANSPOSE as, int row, int column) {
    return as == CblasTrans ? values[column * stride + row] : values[row * stride + column];
  };
  std::vector<float> dense;
  for (int k = 0; k < depth; ++k) {
    for (int j = 0; j < columns; ++j) dense.push_back(at(b, b_stride, b_as, k, j));
  }
  for (int i = 0; i < rows; ++i, out += stride) {
    for (int j = 0; j < columns; ++j) out[j] = keep == 0 ? 0 : keep * out[j];
    for (int k = 0; k < depth; ++k) {
      const float factor = scale * at(a, a_stride, a_as, i, k);
      for (int j = 0; j < columns; ++j) out[j] += factor * dense[k * columns + j];
    }
  }
}
