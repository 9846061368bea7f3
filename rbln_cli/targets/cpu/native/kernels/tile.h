// The register tile that every float product is made of: sums[r][c] += a[r][k] * b[k][c].
//
// `a` is broadcast one number at a time and the lanes run along b's columns, so nothing is summed
// across lanes and each sum takes its terms in order of k, whatever the tile's shape. That is what
// makes a row's result independent of the rows beside it.
#pragma once

#include "../simd/vector.h"

namespace rbln {
namespace {

// Walks through memory that will be needed soon, a step for each step of a tile's loop.
struct Prefetcher {
  uintptr_t next;  // not a pointer: it may run past the end of its tensor
  size_t step;

  template <int Bytes>
  RBLN_INLINE void advance() {
    for (int line = 0; line < Bytes; line += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(next + line), 0, 2);  // into L2
    }
    next += step;
  }
};

// How many vectors wide a tile of `rows` can be, within `sums` registers and `columns` columns.
constexpr int tile_vectors(int rows, int sums, int columns) {
  int vectors = columns / kLanes;
  while (vectors > 1 && vectors * rows > sums) vectors /= 2;
  return vectors;
}

// The weights that one pass reads: `Vectors` of each of `Streams` panels of `Width` columns.
//
// A tile of several rows takes one panel, and prefetches the next. A lone row takes a few panels
// at once and prefetches nothing: over several streams, the processor's own prefetchers read a
// third faster than they do over one, and software prefetches only hold them up.
template <int Rows, int Sums, int Width, int Streams>
struct Pass {
  static constexpr int kVectors = Streams > 1 ? Width / kLanes : tile_vectors(Rows, Sums, Width);
  static constexpr int kCount = Streams * kVectors;
  static constexpr int kPrefetched = Streams > 1 ? 0 : kVectors * kLanes;  // columns

  // Where vector c of the tile lies: `gap` bytes on for each panel, `unit` for each column.
  RBLN_INLINE static const uint8_t* at(const uint8_t* first, size_t gap, int c, int unit) {
    return first + c / kVectors * gap + c % kVectors * kLanes * unit;
  }
};

// Calls body.operator()<rows>(), for 1 <= rows <= Most.
template <int Most, class Body>
RBLN_INLINE void with_rows(int rows, const Body& body) {
  if constexpr (Most > 1) {
    if (rows < Most) return with_rows<Most - 1>(rows, body);
  }
  body.template operator()<Most>();
}

template <int R, int C>
struct Tile {
  V sums[R][C] = {};

  template <int AStride>
  RBLN_INLINE void add_products(const float* a, const V (&b)[C]) {
    RBLN_UNROLL for (int r = 0; r < R; ++r) {
      const V x = splat(a[r * AStride]);
      RBLN_UNROLL for (int c = 0; c < C; ++c) sums[r][c] = fma(x, b[c], sums[r][c]);
    }
  }

  // `b(k, c)` loads vector c of b's row k; `Ahead` bytes are prefetched for each k.
  template <int AStride, int Ahead, class Load>
  RBLN_INLINE void accumulate(const float* a, int depth, Prefetcher& ahead, const Load& b) {
    for (int k = 0; k < depth; ++k) {
      ahead.advance<Ahead>();
      if constexpr (R < C) {  // whichever side is shorter waits in registers
        V x[R];
        RBLN_UNROLL for (int r = 0; r < R; ++r) x[r] = splat(a[r * AStride + k]);
        RBLN_UNROLL for (int c = 0; c < C; ++c) {
          const V column = b(k, c);
          RBLN_UNROLL for (int r = 0; r < R; ++r) sums[r][c] = fma(x[r], column, sums[r][c]);
        }
      } else {
        V row[C];
        RBLN_UNROLL for (int c = 0; c < C; ++c) row[c] = b(k, c);
        add_products<AStride>(a + k, row);
      }
    }
  }

  RBLN_INLINE void write(float* out, int stride) const {
    RBLN_UNROLL for (int r = 0; r < R; ++r) {
      RBLN_UNROLL for (int c = 0; c < C; ++c) store(out + r * stride + c * kLanes, sums[r][c]);
    }
  }
};

}  // namespace
}  // namespace rbln
