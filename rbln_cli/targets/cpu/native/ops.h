// One function for each op of the op set. It checks the operands once and returns what runs each
// step. Indices are data, so those are checked as they are used. The heavy ops call a kernel; the
// ones that only move numbers are written out.
#pragma once

#include <algorithm>

#include "operands.h"

namespace rbln {

using Reader = const OperandReader&;

// ops.cpp, which also has the table of them all.
Matrix read_matrix(Reader in, int columns, int depth);
const float* read_bias(Reader in, int columns);

// attention_ops.cpp
Op attention(Reader in);
Op attention_weights(Reader in);
Op cross_attention(Reader in);
Op paged_attention(Reader in);

// grid_ops.cpp
Op average_pool(Reader in);
Op convolution(Reader in);
Op depth_to_space(Reader in);
Op resize(Reader in);
Op space_to_depth(Reader in);

template <class Body>
void for_each_row(const Rows& rows, Pool& pool, const Body& body) {
  const int grain = ceil_div(kRowGrain, rows.width);
  pool.run(ceil_div(rows.count, grain), [&](int task, void*) {
    for (int row = task * grain; row < std::min(rows.count, (task + 1) * grain); ++row) body(row);
  });
}

}  // namespace rbln
