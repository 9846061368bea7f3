// out = softmax(scale * q K^T) V over a paged KV cache, after storing the step's own K and V in it.
// kernels.h gives the cache's layout. Sums are float32, and K and V are always read as the cache
// rounded them. Decode is bound by reading the cache, and prefill by the FMA units.
//
// The softmax is online, as in FlashAttention. Keys are taken in spans that start at multiples of
// kSpan. Each span gives a partial result relative to its own maximum, and partials are merged in
// order of position. A masked key has a weight of exactly zero. So a query's result has the same
// bits whether one task walks all its spans (prefill) or each span is a task (split-KV decode), and
// whichever queries share its tile.
#pragma once

#include "tile.h"

namespace rbln {
namespace {

// Keys in a span: enough to hide the cost of a merge, few enough that a tile's scores stay in L1.
constexpr int kSpan = 256;
constexpr int kSpanTiles = kSpan / kKeyTile;
// The most queries that reuse one span while it is in L2.
constexpr int kBlockQueries = 8 * kFloatRows;
// Blocks are made smaller until each thread has this many. Their costs differ, by the causal mask.
constexpr int kBlocksPerThread = 6;
// A prefill splits its spans only while their partial results take no more than 16 MB.
constexpr size_t kMaxPrefillPartials = 8000;
// Rows of queries and scores are a cache line longer than needed, to fall in different L1 sets.
constexpr int kStride = 256 + 16;
constexpr int kQueryStride = kMaxHeadDim + 16;
static_assert(kSpan < kStride && kMaxInt16HeadDim < kStride);

// The state of one query's online softmax. Its result is values / sum_exp.
struct alignas(64) SoftmaxState {
  float values[kMaxHeadDim];
  float max_score, sum_exp;

  void merge(const SoftmaxState& next, int width) {
    if (next.sum_exp == 0) return;
    if (sum_exp == 0) {
      std::memcpy(values, next.values, width * sizeof(float));
      max_score = next.max_score;
      sum_exp = next.sum_exp;
      return;
    }
    const float rescale = exp(splat(-__builtin_fabsf(max_score - next.max_score)))[0];
    const float this_scale = next.max_score > max_score ? rescale : 1.f;
    const float next_scale = next.max_score > max_score ? 1.f : rescale;
    for (int i = 0; i < width; i += kLanes) {
      store(values + i,
            fma(load(next.values + i), splat(next_scale), load(values + i) * this_scale));
    }
    sum_exp = sum_exp * this_scale + next.sum_exp * next_scale;
    max_score = next.max_score > max_score ? next.max_score : max_score;
  }

  void write(float* out, int width, const float* sink = nullptr) const {
    const float inverse = 1.f / (sink ? sum_exp + exp(splat(*sink - max_score))[0] : sum_exp);
    for (int i = 0; i < width; i += kLanes) store(out + i, load(values + i) * inverse, width - i);
  }
};

struct Range {
  int begin, end;
  bool empty() const { return begin >= end; }
  Range intersect(Range other) const { return {imax(begin, other.begin), imin(end, other.end)}; }
};

template <class T>
class AttentionJob {
  // Queries of one segment that share a KV head. They are numbered by row, and within it by head.
  struct QueryBlock {
    const Segment* segment;
    int kv_head, first, count;
  };

  struct Workspace {
    float queries[kBlockQueries][kQueryStride];
    float scores[kFloatRows][kStride];
    SoftmaxState merged[kBlockQueries];  // over the spans so far
    SoftmaxState current[kFloatRows];    // over this span
    Range visible[kBlockQueries];
    const T *keys[kSpanTiles], *values[kSpanTiles];  // the current span, tile by tile
    alignas(64) T gathered[2][kSpan * kMaxHeadDim];
  };
  static_assert(sizeof(Workspace) <= ThreadPool::kLocalBytes);

 public:
  AttentionJob(const Attention& op, ThreadPool& pool)
      : op_(op),
        pool_(pool),
        dim_(op.head_dim),
        padded_dim_(round_up(dim_, kKeyTile)),
        kv_heads_(op.k.width / dim_),
        gqa_ratio_(op.q.width / op.k.width) {}

  void run() {
    store_kv();
    int spans = 0, queries = 0;
    for (const Segment* segment = op_.segments; segment < op_.segments + op_.num_segments;
         ++segment) {
      Range keys = {op_.begins[segment->first_row], 0};
      for (int row = segment->first_row; row < segment->first_row + segment->rows; ++row) {
        keys = {imin(keys.begin, op_.begins[row]), imax(keys.end, op_.ends[row])};
      }
      spans = imax(spans, ceil_div(keys.end, kSpan) - keys.begin / kSpan);
      queries = imax(queries, segment->rows * gqa_ratio_);
    }
    const int wanted = pool_.threads() > 1 ? kBlocksPerThread * pool_.threads() : 1;
    while (block_queries_ > kFloatRows && count_blocks() < wanted) block_queries_ -= kFloatRows;
    // A tile of queries reads the keys once, so it is divided only for threads that would be idle.
    block_queries_ = imin(block_queries_, queries);
    while (block_queries_ > 1 && 2 * int64_t{count_blocks()} * spans <= pool_.threads()) {
      block_queries_ = ceil_div(block_queries_, 2);
    }
    const int blocks = count_blocks();
    const size_t partials = size_t(blocks) * spans * block_queries_;
    const bool may_split = queries <= kBlockQueries || partials <= kMaxPrefillPartials;
    if (spans > 1 && blocks < wanted && may_split) return run_split_kv(blocks, spans);
    // Later rows see more keys, so they go first and the short tasks fill in at the end.
    pool_.run(blocks, [&](int task, void* local) {
      Workspace& work = *static_cast<Workspace*>(local);
      const QueryBlock block = block_at(blocks - 1 - task);
      attend(block, load_queries(block, work), work);
      for (int i = 0; i < block.count; ++i) write(block, i, work.merged[i]);
    });
  }

 private:
  // Flash-decoding, for too few queries to occupy the threads: each span is a task of its own. The
  // thread that ends a block's last span merges them all.
  void run_split_kv(int blocks, int spans) const {
    const size_t stride = block_queries_;
    auto* partials = static_cast<SoftmaxState*>(
        pool_.split.reserve(sizeof(SoftmaxState) * blocks * spans * stride));
    constexpr int kLine = 16;  // ints, so that each block's count has a cache line
    int* spans_done = static_cast<int*>(pool_.partials.reserve(sizeof(int) * blocks * kLine));
    for (int index = 0; index < blocks; ++index) spans_done[index * kLine] = 0;
    pool_.run(blocks * spans, [&](int task, void* local) {
      Workspace& work = *static_cast<Workspace*>(local);
      const int index = task / spans;
      const QueryBlock block = block_at(index);
      const Range keys = load_queries(block, work);
      const int start = (keys.begin / kSpan + task % spans) * kSpan;
      attend(block, keys.intersect({start, start + kSpan}), work);
      for (int i = 0; i < block.count; ++i) {
        partials[task * stride + i].sum_exp = 0;
        partials[task * stride + i].merge(work.merged[i], padded_dim_);
      }
      if (__atomic_add_fetch(spans_done + index * kLine, 1, __ATOMIC_ACQ_REL) < spans) return;
      for (int i = 0; i < block.count; ++i) {
        SoftmaxState* first = partials + index * spans * stride + i;
        for (int span = 1; span < spans; ++span) first->merge(first[span * stride], padded_dim_);
        write(block, i, *first);
      }
    });
  }

  int blocks_in(const Segment& segment) const {
    return kv_heads_ * ceil_div(segment.rows * gqa_ratio_, block_queries_);
  }

  int count_blocks() const {
    int blocks = 0;
    for (int i = 0; i < op_.num_segments; ++i) blocks += blocks_in(op_.segments[i]);
    return blocks;
  }

  QueryBlock block_at(int index) const {
    const Segment* segment = op_.segments;
    while (index >= blocks_in(*segment)) index -= blocks_in(*segment++);
    const int per_head = blocks_in(*segment) / kv_heads_;
    const int first = index % per_head * block_queries_;
    return {segment, index / per_head, first,
            imin(block_queries_, segment->rows * gqa_ratio_ - first)};
  }

  int row_of(const QueryBlock& block, int i) const {
    return block.segment->first_row + (block.first + i) / gqa_ratio_;
  }
  int column_of(const QueryBlock& block, int i) const {
    return (block.kv_head * gqa_ratio_ + (block.first + i) % gqa_ratio_) * dim_;
  }

  size_t slot_of(const Segment& segment, int kv_head, int position) const {
    return kv_head * op_.slots +
           size_t(segment.block_table[position / op_.block_size]) * op_.block_size +
           position % op_.block_size;
  }
  T* key_at(size_t slot) const {
    return static_cast<T*>(op_.keys) + slot / kKeyTile * kKeyTile * dim_ + slot % kKeyTile;
  }
  T* value_at(size_t slot) const { return static_cast<T*>(op_.values) + slot * padded_dim_; }

  void to_cache_format(const float* x, T* out) const {
    for (int i = 0; i < padded_dim_; i += kLanes) {
      V y = load(x + i, dim_ - i);
      if constexpr (std::is_same_v<T, Half>) y = max(splat(-kHalfMax), min(splat(kHalfMax), y));
      store(out + i, y);
    }
  }

  // A task has a tile's worth of rows of one head. A decode step's few rows are one task.
  void store_kv() const {
    const int ranges = ceil_div(op_.k.count, kKeyTile);
    const int heads = op_.k.count < kKeyTile ? kv_heads_ : 1;
    pool_.run(kv_heads_ / heads * ranges, [&](int task, void*) {
      const int first = task % ranges * kKeyTile, first_head = task / ranges * heads;
      const Segment* segment = op_.key_segments;
      for (int row = first; row < imin(op_.k.count, first + kKeyTile); ++row) {
        while (row >= segment->first_row + segment->rows) ++segment;
        for (int head = first_head; head < first_head + heads; ++head) {
          const size_t slot = slot_of(*segment, head, op_.positions[row]);
          T key[kMaxHeadDim], *stored = key_at(slot);
          to_cache_format(op_.k[row] + head * dim_, key);
          for (int i = 0; i < dim_; ++i) stored[i * kKeyTile] = key[i];
          to_cache_format(op_.v[row] + head * dim_, value_at(slot));
        }
      }
    });
  }

  static Range union_of(const Range* ranges, int count) {
    Range all = ranges[0];
    for (int i = 1; i < count; ++i)
      all = {imin(all.begin, ranges[i].begin), imax(all.end, ranges[i].end)};
    return all;
  }

  // Scales the block's queries into the workspace. Returns the keys that any of them attends to.
  Range load_queries(const QueryBlock& block, Workspace& work) const {
    for (int i = 0; i < block.count; ++i) {
      const int row = row_of(block, i);
      const float* q = op_.q[row] + column_of(block, i);
      // Rows are too far apart for the hardware prefetchers.
      const int ahead = imin(i + kFloatRows, block.count - 1);
      for (int k = 0; k < dim_; k += 16) {
        __builtin_prefetch(op_.q[row_of(block, ahead)] + column_of(block, ahead) + k);
        __builtin_prefetch(op_.out[row] + column_of(block, i) + k, 1, 2);
      }
      for (int k = 0; k < dim_; k += kLanes)
        store(work.queries[i] + k, load(q + k, dim_ - k) * op_.scale);
      work.visible[i] = {op_.begins[row], op_.ends[row]};
      work.merged[i].sum_exp = 0;
    }
    return union_of(work.visible, block.count);
  }

  void write(const QueryBlock& block, int i, const SoftmaxState& result) const {
    const int column = column_of(block, i);
    const float* sink = op_.sinks ? op_.sinks + column / dim_ : nullptr;
    result.write(op_.out[row_of(block, i)] + column, dim_, sink);
  }

  void attend(const QueryBlock& block, Range keys, Workspace& work) const {
    for (int start = keys.begin / kSpan * kSpan; start < keys.end && !keys.empty();
         start += kSpan) {
      const Range span = keys.intersect({start, start + kSpan});
      find_tiles(block, span, work);
      for (int first = 0; first < block.count; first += kFloatRows) {
        const int count = imin(kFloatRows, block.count - first);
        const Range range = union_of(work.visible + first, count).intersect(span);
        if (range.empty()) continue;
        const Range in_span = {range.begin - start, range.end - start};
        dispatch_count<kFloatRows>(
            count, [&]<int R>() { qk_scores<R>(work.queries[first], in_span, work); });
        for (int r = 0; r < count; ++r) {
          const Range visible = work.visible[first + r].intersect(span);
          if (op_.bias) add_bias(work.scores[r], in_span, block, first + r, start);
          if (op_.softcap) apply_softcap(work.scores[r], in_span);
          softmax(work.scores[r], in_span, {visible.begin - start, visible.end - start},
                  work.current[r]);
        }
        dispatch_count<kFloatRows>(count, [&]<int R>() {
          int column = 0;
          for (; column + kPanel <= padded_dim_; column += kPanel)
            weighted_values<R, kPanel>(in_span, column, work);
          if (column < padded_dim_) weighted_values<R, kKeyTile>(in_span, column, work);
        });
        for (int r = 0; r < count; ++r) work.merged[first + r].merge(work.current[r], padded_dim_);
      }
    }
  }

  // Points the workspace at the span's tiles, which are copied if cache blocks cut across them.
  void find_tiles(const QueryBlock& block, Range span, Workspace& work) const {
    for (int start = span.begin / kKeyTile * kKeyTile; start < span.end; start += kKeyTile) {
      const int tile = start % kSpan / kKeyTile;
      if (op_.block_size % kKeyTile == 0) {
        const size_t slot = slot_of(*block.segment, block.kv_head, start);
        work.keys[tile] = key_at(slot);
        work.values[tile] = value_at(slot);
        continue;
      }
      T* keys = work.gathered[0] + tile * kKeyTile * dim_;
      T* values = work.gathered[1] + tile * kKeyTile * padded_dim_;
      for (int p = imax(start, span.begin); p < imin(start + kKeyTile, span.end); ++p) {
        const size_t slot = slot_of(*block.segment, block.kv_head, p);
        for (int i = 0; i < dim_; ++i) keys[i * kKeyTile + p - start] = key_at(slot)[i * kKeyTile];
        std::memcpy(values + (p - start) * padded_dim_, value_at(slot), padded_dim_ * sizeof(T));
      }
      work.keys[tile] = keys;
      work.values[tile] = values;
    }
  }

  // q K^T for the whole tiles that cover `range`. Softmax masks the garbage outside the range.
  template <int R>
  [[gnu::noinline]] void qk_scores(const float* queries, Range range, Workspace& work) const {
    constexpr int C = tile_vectors(R, kFloatSums, kPanel);
    const int last = (range.end - 1) / kKeyTile;
    for (int key = range.begin / kKeyTile * kKeyTile; key < range.end; key += C * kLanes) {
      const T* keys[C];
      for (int c = 0; c < C; ++c) {
        const int at = key + c * kLanes;
        keys[c] = work.keys[imin(last, at / kKeyTile)] + at % kKeyTile;
      }
      Prefetcher values{reinterpret_cast<uintptr_t>(work.values[key / kKeyTile]),
                        C * kLanes * sizeof(T)};
      Tile<R, C> tile;
      tile.template accumulate<kQueryStride, 1>(
          queries, dim_, values, [&](int k, int c) { return load(keys[c] + k * kKeyTile); });
      tile.write(work.scores[0] + key, kStride);
    }
  }

  // `start` is the position of the span's first key.
  void add_bias(float* scores, Range range, const QueryBlock& block, int query, int start) const {
    const float* bias = op_.bias + column_of(block, query) / dim_ * op_.bias_stride;
    bias += start - op_.positions[row_of(block, query)];
    for (int i = range.begin / kLanes * kLanes; i < range.end; i += kLanes) {
      store(scores + i, load(scores + i) + load(bias + i));
    }
  }

  void apply_softcap(float* scores, Range range) const {
    for (int i = range.begin / kLanes * kLanes; i < range.end; i += kLanes) {
      store(scores + i, op_.softcap * tanh(load(scores + i) / op_.softcap));
    }
  }

  // Replaces the scores in `visible` with exp(score - maximum), and the rest of `range` with zeros.
  static void softmax(float* scores, Range range, Range visible, SoftmaxState& result) {
    const int begin = range.begin / kLanes * kLanes, end = round_up(range.end, kLanes);
    V maxima = splat(-kInfinity), sums = {};
    for (int i = begin; i < end; i += kLanes) {
      if (i < visible.begin || i + kLanes > visible.end) {
        const I position = kLaneIndex + i;
        const I unmasked = (position >= visible.begin) & (position < visible.end);
        store(scores + i, unmasked ? load(scores + i) : splat(-kInfinity));
      }
      maxima = max(maxima, load(scores + i));
    }
    result.max_score = visible.empty() ? 0 : reduce_max(maxima);
    for (int i = begin; i < end; i += kLanes) {
      const V weight = exp(load(scores + i) - result.max_score);
      store(scores + i, weight);
      sums += weight;
    }
    result.sum_exp = reduce_sum(sums);
  }

  // P V. Reads no slot outside `range`: an unwritten one may hold NaN, and 0 * NaN is not 0.
  template <int R, int Width>
  [[gnu::noinline]] void weighted_values(Range range, int first_column, Workspace& work) const {
    constexpr int C = tile_vectors(R, kFloatSums, Width);
    const size_t stride = padded_dim_;
    for (int column = first_column; column < first_column + Width; column += C * kLanes) {
      Tile<R, C> tile;
      Prefetcher no_prefetch{};
      for (int key = range.begin, count; key < range.end; key += count) {
        count = imin(range.end - key, kKeyTile - key % kKeyTile);
        const T* values = work.values[key / kKeyTile] + key % kKeyTile * stride + column;
        tile.template accumulate<kStride, 0>(
            work.scores[0] + key, count, no_prefetch,
            [&](int k, int c) { return load(values + k * stride + c * kLanes); });
      }
      tile.write(work.current[0].values + column, sizeof(SoftmaxState) / sizeof(float));
    }
  }

  const Attention& op_;
  ThreadPool& pool_;
  const int dim_, padded_dim_, kv_heads_;
  const int gqa_ratio_;  // query heads for each KV head
  int block_queries_ = kBlockQueries;
};

void attention(const Attention& op, ThreadPool& pool) {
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
