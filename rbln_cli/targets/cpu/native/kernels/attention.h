// out = softmax(scale * q K^T) V over a paged cache, after storing the rows' own K and V in it.
//
// Keys are taken in spans that start at multiples of kSpan. Each span gives a partial result under
// its own maximum, and partials are merged in order of position. A hidden key weighs exactly zero.
// So a query's result has the same bits whether one task walks all its spans (prefill) or each span
// is a task (decode), and whichever queries share its tile. Sums are float32; K and V are always
// read as the cache rounded them. Decode is bound by reading the cache, prefill by the FMA units.
#pragma once

#include "tile.h"

namespace rbln {
namespace {

// Long enough to hide the cost of a merge, short enough that a tile's scores stay in L1.
constexpr int kSpan = 256;
constexpr int kSpanTiles = kSpan / kKeyTile;
// Queries that take turns over one span while it is in L2.
constexpr int kBlockQueries = 8 * kFloatRows;
// Rows of queries and scores are a cache line longer than needed, to fall in different L1 sets.
constexpr int kStride = 256 + 16;
static_assert(kSpan < kStride && kMaxHeadDim < kStride);

// A softmax-weighted sum in progress; the result is values / total.
struct alignas(64) Partial {
  float values[kMaxHeadDim];
  float peak, total;

  void merge(const Partial& next, int width) {
    if (next.total == 0) return;
    if (total == 0) {
      std::memcpy(values, next.values, width * sizeof(float));
      peak = next.peak, total = next.total;
      return;
    }
    const float fade = exp(splat(-__builtin_fabsf(peak - next.peak)))[0];
    const float own = next.peak > peak ? fade : 1.f, other = next.peak > peak ? 1.f : fade;
    for (int i = 0; i < width; i += kLanes) {
      store(values + i, fma(load(next.values + i), splat(other), load(values + i) * own));
    }
    total = total * own + next.total * other;
    peak = next.peak > peak ? next.peak : peak;
  }

  void write(float* out, int width) const {
    const float inverse = 1.f / total;
    for (int i = 0; i < width; i += kLanes) store(out + i, load(values + i) * inverse, width - i);
  }
};

struct Range {
  int begin, end;
  bool empty() const { return begin >= end; }
  Range within(Range other) const { return {most(begin, other.begin), least(end, other.end)}; }
};

template <class T>
class AttentionJob {
  // Queries of one run that share a KV head, counted row by row and then head by head.
  struct Block {
    const Run* run;
    int kv_head, first, count;
  };

  struct Workspace {
    float queries[kBlockQueries][kStride];
    float scores[kFloatRows][kStride];
    Partial merged[kBlockQueries], fresh[kFloatRows];
    Range visible[kBlockQueries];
    const T *keys[kSpanTiles], *values[kSpanTiles];  // the current span, tile by tile
    alignas(64) T gathered[2][kSpan * kMaxHeadDim];
  };
  static_assert(sizeof(Workspace) <= Pool::kLocalBytes);

 public:
  AttentionJob(const Attention& op, Pool& pool)
      : op_(op),
        pool_(pool),
        dim_(op.head_dim),
        padded_(round_up(dim_, kKeyTile)),
        kv_heads_(op.k.width / dim_),
        sharing_(op.q.width / op.k.width) {}

  void run() const {
    store_rows();
    int blocks = 0, spans = 0, queries = 0;
    for (const Run* run = op_.runs; run < op_.runs + op_.num_runs; ++run) {
      Range keys = {op_.begins[run->first_row], 0};
      for (int row = run->first_row; row < run->first_row + run->rows; ++row) {
        keys = {least(keys.begin, op_.begins[row]), most(keys.end, op_.ends[row])};
      }
      blocks += blocks_in(*run);
      spans = most(spans, ceil_div(keys.end, kSpan) - keys.begin / kSpan);
      queries = most(queries, run->rows * sharing_);
    }
    if (queries <= kBlockQueries && spans > 1 && blocks < 4 * pool_.threads()) {
      return run_split(blocks, spans, queries);
    }
    // Later rows see more keys, so they go first and the short tasks fill in at the end.
    pool_.run(blocks, [&](int task, void* local) {
      Workspace& work = *static_cast<Workspace*>(local);
      const Block block = block_at(blocks - 1 - task);
      attend(block, load_queries(block, work), work);
      for (int i = 0; i < block.count; ++i) write(block, i, work.merged[i]);
    });
  }

 private:
  // Too few queries to go round: each span is a task, and the partials are merged afterwards.
  void run_split(int blocks, int spans, size_t each) const {
    auto* partials =
        static_cast<Partial*>(pool_.partials.reserve(sizeof(Partial) * blocks * spans * each));
    pool_.run(blocks * spans, [&](int task, void* local) {
      Workspace& work = *static_cast<Workspace*>(local);
      const Block block = block_at(task / spans);
      const Range keys = load_queries(block, work);
      const int start = (keys.begin / kSpan + task % spans) * kSpan;
      attend(block, keys.within({start, start + kSpan}), work);
      for (int i = 0; i < block.count; ++i) {
        partials[task * each + i].total = 0;
        partials[task * each + i].merge(work.merged[i], padded_);
      }
    });
    for (int index = 0; index < blocks; ++index) {
      const Block block = block_at(index);
      for (int i = 0; i < block.count; ++i) {
        Partial* first = partials + index * spans * each + i;
        for (int span = 1; span < spans; ++span) first->merge(first[span * each], padded_);
        write(block, i, *first);
      }
    }
  }

  int blocks_in(const Run& run) const {
    return kv_heads_ * ceil_div(run.rows * sharing_, kBlockQueries);
  }

  Block block_at(int index) const {
    const Run* run = op_.runs;
    while (index >= blocks_in(*run)) index -= blocks_in(*run++);
    const int per_head = blocks_in(*run) / kv_heads_, first = index % per_head * kBlockQueries;
    return {run, index / per_head, first, least(kBlockQueries, run->rows * sharing_ - first)};
  }

  int row_of(const Block& block, int i) const {
    return block.run->first_row + (block.first + i) / sharing_;
  }
  int column_of(const Block& block, int i) const {
    return (block.kv_head * sharing_ + (block.first + i) % sharing_) * dim_;
  }

  size_t slot_of(const Run& run, int kv_head, int position) const {
    return kv_head * op_.slots + size_t(run.blocks[position / op_.block_size]) * op_.block_size +
           position % op_.block_size;
  }
  T* key_at(size_t slot) const {
    return static_cast<T*>(op_.keys) + slot / kKeyTile * kKeyTile * dim_ + slot % kKeyTile;
  }
  T* value_at(size_t slot) const { return static_cast<T*>(op_.values) + slot * padded_; }

  void narrow(const float* x, T* out) const {
    for (int i = 0; i < padded_; i += kLanes) {
      V y = load(x + i, dim_ - i);
      if constexpr (std::is_same_v<T, Half>) y = max(splat(-kHalfMax), min(splat(kHalfMax), y));
      store(out + i, y);
    }
  }

  void store_rows() const {
    const int grain = 2 * kKeyTile;
    pool_.run(ceil_div(op_.k.count, grain), [&](int task, void*) {
      const Run* run = op_.key_runs;
      for (int row = task * grain; row < least(op_.k.count, (task + 1) * grain); ++row) {
        while (row >= run->first_row + run->rows) ++run;
        for (int head = 0; head < kv_heads_; ++head) {
          const size_t slot = slot_of(*run, head, op_.positions[row]);
          T key[kMaxHeadDim], *stored = key_at(slot);
          narrow(op_.k[row] + head * dim_, key);
          for (int i = 0; i < dim_; ++i) stored[i * kKeyTile] = key[i];
          narrow(op_.v[row] + head * dim_, value_at(slot));
        }
      }
    });
  }

  static Range cover(const Range* ranges, int count) {
    Range all = ranges[0];
    for (int i = 1; i < count; ++i)
      all = {least(all.begin, ranges[i].begin), most(all.end, ranges[i].end)};
    return all;
  }

  // Returns the keys that any of the block's queries sees.
  Range load_queries(const Block& block, Workspace& work) const {
    for (int i = 0; i < block.count; ++i) {
      const int row = row_of(block, i);
      const float* q = op_.q[row] + column_of(block, i);
      for (int k = 0; k < dim_; k += kLanes)
        store(work.queries[i] + k, load(q + k, dim_ - k) * op_.scale);
      work.visible[i] = {op_.begins[row], op_.ends[row]};
      work.merged[i].total = 0;
    }
    return cover(work.visible, block.count);
  }

  void write(const Block& block, int i, const Partial& result) const {
    result.write(op_.out[row_of(block, i)] + column_of(block, i), dim_);
  }

  void attend(const Block& block, Range keys, Workspace& work) const {
    for (int start = keys.begin / kSpan * kSpan; start < keys.end && !keys.empty();
         start += kSpan) {
      const Range span = keys.within({start, start + kSpan});
      locate(block, span, work);
      for (int first = 0; first < block.count; first += kFloatRows) {
        const int count = least(kFloatRows, block.count - first);
        const Range seen = cover(work.visible + first, count).within(span);
        if (seen.empty()) continue;
        const Range local = {seen.begin - start, seen.end - start};
        with_rows<kFloatRows>(count, [&]<int R>() { score<R>(work.queries[first], local, work); });
        for (int r = 0; r < count; ++r) {
          const Range own = work.visible[first + r].within(span);
          if (op_.softcap) cap(work.scores[r], local);
          soften(work.scores[r], local, {own.begin - start, own.end - start}, work.fresh[r]);
        }
        with_rows<kFloatRows>(count, [&]<int R>() {
          int column = 0;
          for (; column + kPanel <= padded_; column += kPanel)
            weigh<R, kPanel>(local, column, work);
          if (column < padded_) weigh<R, kKeyTile>(local, column, work);
        });
        for (int r = 0; r < count; ++r) work.merged[first + r].merge(work.fresh[r], padded_);
      }
    }
  }

  // Points the workspace at the span's tiles: in place, or copied where blocks cut across tiles.
  void locate(const Block& block, Range span, Workspace& work) const {
    for (int start = span.begin / kKeyTile * kKeyTile; start < span.end; start += kKeyTile) {
      const int tile = start % kSpan / kKeyTile;
      if (op_.block_size % kKeyTile == 0) {
        const size_t slot = slot_of(*block.run, block.kv_head, start);
        work.keys[tile] = key_at(slot);
        work.values[tile] = value_at(slot);
        continue;
      }
      T* keys = work.gathered[0] + tile * kKeyTile * dim_;
      T* values = work.gathered[1] + tile * kKeyTile * padded_;
      for (int p = most(start, span.begin); p < least(start + kKeyTile, span.end); ++p) {
        const size_t slot = slot_of(*block.run, block.kv_head, p);
        for (int i = 0; i < dim_; ++i) keys[i * kKeyTile + p - start] = key_at(slot)[i * kKeyTile];
        std::memcpy(values + (p - start) * padded_, value_at(slot), padded_ * sizeof(T));
      }
      work.keys[tile] = keys;
      work.values[tile] = values;
    }
  }

  // Scores for whole tiles around `seen`. Those outside it are garbage, which soften() drops.
  template <int R>
  [[gnu::noinline]] void score(const float* queries, Range seen, Workspace& work) const {
    constexpr int C = tile_vectors(R, kFloatSums, kPanel);
    const int last = (seen.end - 1) / kKeyTile;
    for (int key = seen.begin / kKeyTile * kKeyTile; key < seen.end; key += C * kLanes) {
      const T* keys[C];
      for (int c = 0; c < C; ++c) {
        keys[c] =
            work.keys[least(last, (key + c * kLanes) / kKeyTile)] + (key + c * kLanes) % kKeyTile;
      }
      Prefetcher values{reinterpret_cast<uintptr_t>(work.values[key / kKeyTile]),
                        C * kLanes * sizeof(T)};
      Tile<R, C> tile;
      tile.template accumulate<kStride, 1>(
          queries, dim_, values, [&](int k, int c) { return load(keys[c] + k * kKeyTile); });
      tile.write(work.scores[0] + key, kStride);
    }
  }

  void cap(float* scores, Range seen) const {
    for (int i = seen.begin / kLanes * kLanes; i < seen.end; i += kLanes) {
      store(scores + i, op_.softcap * tanh(load(scores + i) / op_.softcap));
    }
  }

  // Turns the scores in `own` into weights, and the rest of `seen` into zeros.
  static void soften(float* scores, Range seen, Range own, Partial& result) {
    const int begin = seen.begin / kLanes * kLanes, end = round_up(seen.end, kLanes);
    V peak = splat(-kInfinity), total = {};
    for (int i = begin; i < end; i += kLanes) {
      if (i < own.begin || i + kLanes > own.end) {
        const I position = kLaneIndex + i;
        store(scores + i, (position >= own.begin) & (position < own.end) ? load(scores + i)
                                                                         : splat(-kInfinity));
      }
      peak = max(peak, load(scores + i));
    }
    result.peak = own.empty() ? 0 : max_of(peak);
    for (int i = begin; i < end; i += kLanes) {
      const V weight = exp(load(scores + i) - result.peak);
      store(scores + i, weight);
      total += weight;
    }
    result.total = sum_of(total);
  }

  // Reads no value outside `seen`: an unwritten slot may hold a NaN, and zero times that is not
  // zero.
  template <int R, int Width>
  [[gnu::noinline]] void weigh(Range seen, int first_column, Workspace& work) const {
    constexpr int C = tile_vectors(R, kFloatSums, Width);
    const size_t stride = padded_;
    for (int column = first_column; column < first_column + Width; column += C * kLanes) {
      Tile<R, C> tile;
      Prefetcher none{};
      for (int key = seen.begin, count; key < seen.end; key += count) {
        count = least(seen.end - key, kKeyTile - key % kKeyTile);
        const T* values = work.values[key / kKeyTile] + key % kKeyTile * stride + column;
        tile.template accumulate<kStride, 0>(work.scores[0] + key, count, none, [&](int k, int c) {
          return load(values + k * stride + c * kLanes);
        });
      }
      tile.write(work.fresh[0].values + column, sizeof(Partial) / sizeof(float));
    }
  }

  const Attention& op_;
  Pool& pool_;
  const int dim_, padded_, kv_heads_;
  const int sharing_;  // query heads for each KV head
};

void attention(const Attention& op, Pool& pool) {
  switch (op.format) {
    case Format::float16:
      return AttentionJob<Half>(op, pool).run();
    case Format::fp8:
      return AttentionJob<Fp8>(op, pool).run();
    default:
      return AttentionJob<float>(op, pool).run();
  }
}

}  // namespace
}  // namespace rbln
