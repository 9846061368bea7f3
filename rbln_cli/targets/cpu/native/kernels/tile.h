// The register tile (GEMM microkernel) of every float product: sums[r][c] += a[r][k] * b[k][c].
//
// `a` is broadcast one number at a time and the lanes run along b's columns. So nothing is summed
// across lanes, and each float32 sum takes its terms in order of k, whatever the tile's shape. That
// makes a row's result independent of the other rows in the batch.
#pragma once

#include "../simd/vector.h"

namespace rbln {
namespace {

// Bytes to prefetch ahead in a panel that is read only once: memory latency times one core's
// bandwidth, with room to spare.
constexpr size_t kPrefetchDistance = 4096;
constexpr size_t kStreamDistance = 2048;  // the same, in each of several streams
#ifdef RBLN_VNNI
constexpr bool kPrefetchesStreams = true;
#else
constexpr bool kPrefetchesStreams = kLanes == 16;
#endif

// Prefetches memory that will be needed soon, `step` bytes for each iteration of a tile's loop.
struct Prefetcher {
  uintptr_t next;  // an integer, because a pointer may not run past the end of its tensor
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

// The weights that one pass over the depth reads: kVectors from each of `Streams` panels, which are
// `Width` columns wide.
//
// A tile of several rows reads one panel, and prefetches the next. A single row reads a few panels
// at once, since the hardware prefetchers are a third faster over several streams than over one.
// Prefetching just ahead in each stream gains another tenth on Zen 4 and a quarter on Zen 5, but
// loses on Zen 3, so it is left to processors with AVX-512 or AVX-VNNI.
template <int Rows, int Sums, int Width, int Streams>
struct PanelPass {
  static constexpr int kVectors = Streams > 1 ? Width / kLanes : tile_vectors(Rows, Sums, Width);
  static constexpr int kCount = Streams * kVectors;
  static constexpr int kPrefetched = Streams > 1 ? 0 : kVectors * kLanes;  // columns

  // `step` is about to be read in the first panel: four bytes of each column.
  RBLN_INLINE static void prefetch_streams(const uint8_t* step, size_t gap) {
    if constexpr (Streams > 1 && kPrefetchesStreams) {
      RBLN_UNROLL for (int stream = 0; stream < Streams; ++stream) {
        const uintptr_t ahead = reinterpret_cast<uintptr_t>(step) + stream * gap + kStreamDistance;
        for (int line = 0; line < 4 * Width; line += 64) {
          __builtin_prefetch(reinterpret_cast<const void*>(ahead + line), 0, 3);  // into L1
        }
      }
    }
  }

  // The address of the tile's vector c. Panels are `gap` bytes apart, and columns `unit` bytes.
  RBLN_INLINE static const uint8_t* at(const uint8_t* first, size_t gap, int c, int unit) {
    return first + c / kVectors * gap + c % kVectors * kLanes * unit;
  }
};

// Calls body.operator()<count>(), for 1 <= count <= Max.
template <int Max, class Body>
RBLN_INLINE void dispatch_count(int count, const Body& body) {
  if constexpr (Max > 1) {
    if (count < Max) return dispatch_count<Max - 1>(count, body);
  }
  body.template operator()<Max>();
}

// R rows by C vectors of sums.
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

  // `b(k, c)` loads vector c of b's row k; PrefetchBytes are prefetched for each k.
  template <int AStride, int PrefetchBytes, class Load>
  RBLN_INLINE void accumulate(const float* a, int depth, Prefetcher& prefetcher, const Load& b) {
    for (int k = 0; k < depth; ++k) {
      prefetcher.advance<PrefetchBytes>();
      if constexpr (R < C) {  // the shorter side is held in registers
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
