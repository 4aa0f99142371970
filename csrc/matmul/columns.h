// Which of a matrix's rows each panel holds as its columns, and where their results go. Every format shares this.
#pragma once

#include "matmul/dot.h"
#include "threads.h"

namespace trunkline {
namespace {

// Few rows are bound by memory, and one core reads several streams half as fast again as one.
constexpr int kStreams = 4;

struct Columns {
  const Matrix& matrix;
  const int count = ceil_div(matrix.outputs, matrix.gated ? kLanes : kPanelWidth);  // of panels

  int first_output(int panel) const { return panel * (matrix.gated ? kLanes : kPanelWidth); }
  float* output(const Matmul& job, int row, int panel) const {
    return job.output + size_t(row) * matrix.outputs + first_output(panel);
  }

  // Writes a panel's results for `rows` rows. `product(row, results)` counts them from `first_row`.
  template <class Product>
  INLINE void emit(const Matmul& job, int panel, int first_row, int rows, Product product) const {
    const Matrix shape = matrix;  // a copy, which the stores cannot touch
    const int left = shape.outputs - first_output(panel);
    const bool is_gelu = job.gelu;
    float* to = output(job, first_row, panel);
    for (int row = 0; row < rows; ++row, to += shape.outputs) {
      Floats results[2];
      product(row, results);
      const Floats a = results[0], b = results[1];
      store(to, shape.gated ? (is_gelu ? gelu(a) : silu(a)) * b : a, left);
      if (!shape.gated) store(to + kLanes, b, left - kLanes);
    }
  }

  // With the row that it holds, counting on through a gated matrix's second weight.
  template <class Body> void for_each_column(Body body) const {
    parallel_for(count, [&](int panel) {
      for (int column = 0; column < kPanelWidth; ++column) {
        const bool second = matrix.gated && column >= kLanes;
        const int output = first_output(panel) + column - second * kLanes;
        if (output < matrix.outputs) body(panel, column, second * matrix.outputs + output);
      }
    });
  }
};

}  // namespace
}  // namespace trunkline
