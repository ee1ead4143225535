#pragma once

// The arithmetic of mlp.cpp, on the calling thread.

#include <cblas.h>
#include <overspill/overspill.h>

#include <algorithm>
#include <vector>

#include "factor.h"

namespace mlp {

using Matrix = std::vector<float>;

class Backend {
 public:
  static constexpr overspill::DeviceKind kDevice = overspill::DeviceKind::Cpu;

  Backend(const std::string& device, std::size_t /*largest_copy*/) {
    if (device != "cpu") throw overspill::ConfigError("mlp needs device=cpu. Run mlp_cuda.");
  }

  overspill::Stream stream() const { return {}; }

  void upload(const std::vector<float>& values, Matrix& to) { to = values; }
  std::vector<float> download(const Matrix& from) { return from; }

  /// `out = a * b + keep * out`
  void multiply(const Factor& a, const Factor& b, float keep, std::span<float> out) {
    const auto as = [](const Factor& f) { return f.is_transposed ? CblasTrans : CblasNoTrans; };
    cblas_sgemm(CblasRowMajor, as(a), as(b), a.rows, b.columns, a.columns, 1, a.values.data(),
                a.stride(), b.values.data(), b.stride(), keep, out.data(), b.columns);
  }

  /// `to = scale * from + keep * to`
  void add(float scale, const Matrix& from, float keep, Matrix& to) {
    for (std::size_t i = 0; i < to.size(); ++i) to[i] = scale * from[i] + keep * to[i];
  }

  void keep_where_positive(const Matrix& gate, Matrix& values) {
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = gate[i] > 0 ? values[i] : 0;
  }
};

}  // namespace mlp
