// What the executor hands to the kernels. kernels.cpp is built once for each instruction set and
// fills in a Kernels table; ops.h has checked every size and index before a kernel runs.
#pragma once

#include <cstddef>
#include <cstdint>

#include "pool.h"

namespace rbln {

// The weight layout, which packing.py writes and describes.
constexpr int kPanel = 32;        // output columns stored side by side
constexpr int kHalfPanel = 16;    // a gated panel's gate or up half; an adapter's panel
constexpr int kGroup = 64;        // inputs that share a scale; depths are padded to whole groups
constexpr int kNibbleOffset = 8;  // int4 weights are stored plus this

// The KV cache layout: keys [kv_heads][slots / kKeyTile][head_dim][kKeyTile] and values
// [kv_heads][slots][head_dim, padded to kKeyTile], where slot = block * block_size + offset.
constexpr int kKeyTile = 16;
constexpr int kMaxHeadDim = 256;

// Elements in a task of a rowwise op: a decode step's rows stay on the calling thread.
constexpr int kRowGrain = 16384;

enum class Format { float32, float16, bfloat16, int8, int4, fp8 };
enum class Activation { none, silu, gelu_tanh, gelu, quick_gelu, relu, sigmoid, tanh };

// `static` here and below: a shared copy could be one that was built for a wider instruction set.
static constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

static constexpr size_t element_bytes(Format format) {
  return format == Format::float32 ? 4 : format == Format::int8 || format == Format::fp8 ? 1 : 2;
}

static constexpr bool is_quantized(Format format) {
  return format == Format::int8 || format == Format::int4;
}

static constexpr size_t scale_bytes(Format format, int groups, int width) {
  return is_quantized(format) ? round_up(int64_t{2} * groups * width, 64) : 0;
}

static constexpr size_t panel_bytes(Format format, int groups, int width) {
  const size_t count = size_t{kGroup} * groups * width;
  return scale_bytes(format, groups, width) +
         (format == Format::int4 ? count / 2 : count * element_bytes(format));
}

// Float rows in the arena. A null `data` marks an optional operand that is absent.
struct Rows {
  float* data = nullptr;
  int count = 0;
  int width = 0;
  size_t stride = 0;
  [[gnu::always_inline]] float* operator[](size_t row) const { return data + row * stride; }
};

struct Matrix {
  const uint8_t* panels;
  Format format;
  int columns;               // outputs, before padding to whole panels
  const uint8_t* remainder;  // what int4 panels leave out, as int4 panels again; or null
};

// One adapter's update to one linear op: up(down(x)).
struct LowRank {
  // Which ranks feed one half panel of the output, and where its [count][kHalfPanel] weights start.
  struct Band {
    int32_t first, count, offset;
  };
  const uint8_t* down;  // half panels: int8 over a quantized base, otherwise in its format
  int rank;             // a multiple of kHalfPanel
  const void* up;       // int8 over a quantized base, otherwise float32
  const float* scales;  // one for each output column
  const Band* bands;
};

struct Linear {
  Rows x, out, residual;
  Matrix weight;
  const float* bias;           // padded to whole panels, or null
  const float* input_factors;  // for quantized weights: padded to whole groups, or null
  Activation activation;
  bool gated;                      // out = activation(first half of each panel) * second half
  const LowRank* const* adapters;  // one for each row, null where it has none; or null for all
};

// Consecutive rows of one sequence.
struct Run {
  int first_row, rows;
  const int32_t* blocks = nullptr;
};

struct Attention {
  Rows q, k, v, out;
  int head_dim;
  float scale, softcap;        // a cap of 0 is none
  const Run *runs, *key_runs;  // of q's rows, and of k's and v's
  int num_runs;
  const int32_t* positions;      // for each row of k: where it is stored
  const int32_t *begins, *ends;  // for each row of q: the positions that it sees
  void *keys, *values;
  Format format;
  int block_size;
  size_t slots;  // a multiple of kKeyTile
};

struct Norm {
  Rows x, out, residual;
  const float *weight, *bias;  // a bias makes it a layer norm; without one it is an RMS norm
  int size;                    // a row is normalised in pieces of this size: whole, or by head
  float eps, offset;
};

struct Kernels {
  void (*linear)(const Linear&, Pool&);
  void (*attention)(const Attention&, Pool&);
  void (*int16_attention)(const Attention&, Pool&);  // unmasked, and with no cache
  void (*norm)(const Norm&, Pool&);
  void (*rotary)(Rows x, Rows angles, Rows out, Pool&);
  void (*activate)(Rows x, Activation, float scale, Rows out, Pool&);
  void (*unpack_row)(const Matrix&, int index, int width, float scale, float* out);
  void (*read_through)(const uint8_t* memory, size_t bytes, Pool&);
};

}  // namespace rbln
