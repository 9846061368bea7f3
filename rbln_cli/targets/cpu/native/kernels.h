// The kernels' arguments. kernels.cpp is built once for each instruction set and fills in a Kernels
// table. The kernels check nothing: the ops (ops.h) have checked every size and index by then.
#pragma once

#include <cstddef>
#include <cstdint>

#include "thread_pool.h"

namespace rbln {

// The weight layout, which artifact/packing.py writes and describes. A matrix's depth is its number
// of inputs, and its columns are its outputs.
constexpr int kPanel = 32;      // output columns stored side by side
constexpr int kHalfPanel = 16;  // the gate or up half of a gated panel; a LoRA panel
constexpr int kGroup = 64;      // inputs that share a scale; depths are padded to whole groups

// The KV cache layout: keys [kv_heads][slots / kKeyTile][head_dim][kKeyTile] and values
// [kv_heads][slots][head_dim, padded to kKeyTile], where slot = block * block_size + offset.
constexpr int kKeyTile = 16;
constexpr int kMaxHeadDim = 512;
constexpr int kMaxInt16HeadDim = 256;

// A recurrent head's state is [value_dim / kStateStripe][key_dim][kStateStripe], so that a stripe
// stays in L1 through a whole chunk. models/delta_net.py sizes the cache by the same number.
constexpr int kStateStripe = 32;

// Elements in one task of a rowwise op: enough that a decode step stays on the calling thread.
constexpr int kRowGrain = 16384;

// int2 is only for the remainder of an LM head.
enum class Format { float32, float16, bfloat16, fp8, int8, int6, int5, int4, int2 };
enum class Activation { none, silu, gelu_tanh, gelu, quick_gelu, relu, sigmoid, tanh };

// These are `static`, or the linker could keep a copy that was built for a wider instruction set.
static constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

static constexpr int element_bits(Format format) {
  constexpr int kBits[] = {32, 16, 16, 8, 8, 6, 5, 4, 2};
  return kBits[static_cast<int>(format)];
}

static constexpr bool is_quantized(Format format) { return format >= Format::int8; }

static constexpr size_t scale_bytes(Format format, int groups, int width) {
  return is_quantized(format) ? round_up(int64_t{2} * groups * width, 64) : 0;
}

static constexpr size_t panel_bytes(Format format, int groups, int width) {
  return scale_bytes(format, groups, width) +
         size_t{kGroup} / 8 * groups * width * element_bits(format);
}

// Float rows in the arena. A null `data` marks an optional operand that is absent.
struct Rows {
  float* data = nullptr;
  int count = 0;
  int width = 0;
  size_t stride = 0;
  [[gnu::always_inline]] float* operator[](size_t row) const { return data + row * stride; }
};

// For a rowwise op. One that is worth sharing at all is shared among all the threads.
static constexpr int rows_per_task(const Rows& rows, int threads) {
  const int grain = ceil_div(kRowGrain, rows.width), share = ceil_div(rows.count, threads);
  return rows.count > grain && share < grain ? share : grain;
}

template <class Body>
static void for_each_row(Rows rows, ThreadPool& pool, const Body& body) {
  const int grain = rows_per_task(rows, pool.threads());
  pool.run(ceil_div(rows.count, grain), [&](int task, void*) {
    for (int row = task * grain; row < rows.count && row < (task + 1) * grain; ++row) body(row);
  });
}

struct Matrix {
  const uint8_t* panels;
  Format format;
  int columns;                         // outputs, before padding to whole panels
  const uint8_t* remainder = nullptr;  // an int4 LM head's low bits (kernels/lm_head.h)
  Format remainder_format = Format::int4;
};

// One LoRA adapter's update to one linear op: up(down(x)), where down is lora_A and up is lora_B.
struct Lora {
  // The ranks that feed one half panel of the output, and the offset of their weights in `up`.
  struct RankRange {
    int32_t first, count, offset;
  };
  const uint8_t* down;  // half panels: int8 over a quantized base, otherwise in the base's format
  int rank;             // a multiple of kHalfPanel
  const void* up;       // [count][kHalfPanel] each: int8 over a quantized base, or else float32
  const float* scales;  // one for each output column
  const RankRange* rank_ranges;  // one for each half panel of the output
};

// Consecutive rows of a linear that are multiplied by one matrix of a stack: an expert's tokens.
struct RowGroup {
  int first_row, rows, matrix;
};

struct Linear {
  Rows x, out, residual;
  Matrix weight;
  const float* bias;           // padded to whole panels, or null
  const float* input_factors;  // scale x before it is quantized; padded to groups, or null
  Activation activation;
  bool gated;                             // out = activation(a panel's first half) * its second
  const Lora* const* adapters = nullptr;  // if any row has one: each row's adapter, or null
  float gate_limit = 0;  // if not 0, gpt-oss's: it caps the gate, and clamps the rest, which is + 1
  const uint8_t* top_k = nullptr;  // for each row: how many logits must be exact, or 0 for all
  // With `groups`, the weight and the bias are stacks, and the groups cover the rows of `out`.
  const RowGroup* groups = nullptr;
  int num_groups = 1;
  const int32_t* sources = nullptr;  // if given, each row of `out` comes from this row of `x`
  // For a convolution, `sources` has this many for each row of `out`. They are taken side by side,
  // and a negative one is zeros. The width of `x` is then whole groups.
  int taps = 1;
};

// Consecutive rows of one sequence, and that sequence's block table.
struct Segment {
  int first_row, rows;
  const int32_t* block_table = nullptr;
};

struct Attention {
  Rows q, k, v, out;
  int head_dim;
  float scale, softcap;                    // a softcap of 0 means no cap
  const Segment *segments, *key_segments;  // of the rows of q, and of the rows of k and v
  int num_segments;
  const int32_t* positions;      // for each row of k: its position in its sequence
  const int32_t *begins, *ends;  // for each row of q: the key positions that it attends to
  void *keys, *values;           // the KV cache
  Format format;
  int block_size;
  size_t slots;        // a multiple of kKeyTile
  const float* sinks;  // for each query head, a score that joins its softmax; or null
  // Added to the scores, if not null. A key that is `distance` after its query, which may be
  // negative, gets bias[head * bias_stride + distance]. It may be read a vector past either end.
  const float* bias;
  size_t bias_stride;
};

// Consecutive rows of one sequence in a recurrent op. The state is read from one place and written
// to another, so a snapshot is never changed, and a step can be taken back.
struct StateSegment {
  int first_row, rows;
  const float* before;  // null at the start of a sequence, where the state is zeros
  float* after;
};

struct CausalConvolution {
  Rows x, out;
  const float* weight;  // [taps][width]; the state is the last [taps - 1][width] inputs
  int taps;
  Activation activation;
  const StateSegment* segments;
  int num_segments;
};

struct GatedDelta {
  Rows x, a, b, out;  // x holds q, k and v
  const float *a_log, *dt_bias;
  int key_heads, key_dim;
  const StateSegment* segments;
  int num_segments;
};

struct Norm {
  Rows x, out, residual;
  const float *weight, *bias;  // a bias makes it a layer norm; without one it is an RMS norm
  int size;                    // elements normalised together: a whole row, or one head
  float eps, offset;
};

struct GroupNorm {
  Rows x, out;
  const float *weight, *bias;
  int groups;
  float eps;
  Activation activation;
};

struct Kernels {
  void (*linear)(const Linear&, ThreadPool&);
  void (*attention)(const Attention&, ThreadPool&);
  void (*int16_attention)(const Attention&, ThreadPool&);  // unmasked, and with no cache
  void (*norm)(const Norm&, ThreadPool&);
  void (*rotary)(Rows x, Rows angles, int head_dim, int start, Rows out, ThreadPool&);
  void (*activate)(Rows x, Activation, float scale, Rows out, ThreadPool&);
  void (*unpack_row)(const Matrix&, int index, int width, float scale, float* out);
  void (*read_through)(const uint8_t* memory, size_t bytes, ThreadPool&);
  void (*causal_convolution)(const CausalConvolution&, ThreadPool&);
  void (*gated_delta)(const GatedDelta&, ThreadPool&);
  void (*group_norm)(const GroupNorm&, ThreadPool&);
};

}  // namespace rbln
