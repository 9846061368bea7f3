// One binder for each op of models/ops.py. A binder checks the op's operands once, and returns the
// closure that runs in each step. Indices are data, so the closure checks those as it uses them.
// Heavy ops call a kernel, and those that only move numbers are written out in place.
#pragma once

#include <algorithm>

#include "operands.h"

namespace rbln {

using Args = const OperandReader&;

// ops.cpp, which also has the table of all binders.
Format read_weight_format(Args args, const char* name);
Matrix read_matrix(Args args, int columns, int depth);
const float* read_bias(Args args, int columns);
const float* read_input_factors(Args args, Format format, int depth);
Activation read_activation(Args args);

// attention_ops.cpp
Op attention(Args args);
Op attention_weights(Args args);
Op cross_attention(Args args);
Op paged_attention(Args args);

// copy_ops.cpp
Op concat(Args args);
Op constant(Args args);
Op lookup(Args args);
Op mask_rows(Args args);
Op mean_rows(Args args);
Op merge_rows(Args args);
Op select_rows(Args args);
Op slice_heads(Args args);
Op slice_rows(Args args);

// expert_ops.cpp
Op experts(Args args);

// recurrent_ops.cpp
Op causal_convolution(Args args);
Op gated_delta(Args args);

// grid_ops.cpp
Op average_pool(Args args);
Op convolution(Args args);
Op depth_to_space(Args args);
Op group_norm(Args args);
Op resize(Args args);
Op space_to_depth(Args args);

}  // namespace rbln
