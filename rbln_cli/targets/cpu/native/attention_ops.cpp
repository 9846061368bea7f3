// The attention ops. They differ in where keys are kept and in how they are masked. All but
// attention_weights and quantized attention run on the one kernel in kernels/attention.h.
#include <numeric>

#include "ops.h"

namespace rbln {
namespace {

using Integers = std::vector<int32_t>;

Integers arange(size_t count) {
  Integers numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

// The operands that every attention op has.
struct Qkv {
  ArenaValue q, k, v, out;
  int head_dim;
  float scale, softcap;

  explicit Qkv(Args args, bool has_values = true)
      : q(has_values ? args.like_output("q") : args.rowwise("q")),
        k(args.input("k")),
        v(has_values ? args.input("v") : k),
        out(args.out),
        head_dim(args.size("head_dim")),
        scale(args.number("scale")),
        softcap(args.has("softcap") ? args.number("softcap") : 0) {
    require(head_dim <= kMaxHeadDim, "heads are wider than 512");
    require(k.same_shape(v) && k.width % head_dim == 0 && q.width % k.width == 0,
            "q, k and v do not divide into heads");
    require(int64_t{q.rows} * (q.width / head_dim) <= 16 * kMaxSize, "too many queries");
  }

  size_t key_elements(size_t slots) const { return slots * k.width; }
  size_t value_elements(size_t slots) const {
    return slots * (k.width / head_dim) * round_up(head_dim, kKeyTile);
  }

  Attention kernel_args(const Step& step) const {
    Attention op{};
    op.q = q.view(step), op.k = k.view(step), op.v = v.view(step), op.out = out.view(step);
    op.head_dim = head_dim, op.scale = scale, op.softcap = softcap;
    return op;
  }
};

struct KvCache {
  int block_size, num_blocks;
  Format format;
  size_t slots;
  void *keys, *values;

  KvCache(Args args, const Qkv& qkv)
      : block_size(args.size("block_size")),
        num_blocks(args.size("num_blocks")),
        format(parse_format(args.text("cache_format"))),
        slots(round_up(int64_t{block_size} * num_blocks, kKeyTile)) {
    require(!is_quantized(format) && format != Format::bfloat16, "unknown cache format");
    require(slots <= 64 * kMaxSize, "the cache has too many slots");
    const size_t bytes = element_bits(format) / 8;
    keys = args.tensor<uint8_t>("keys", qkv.key_elements(slots) * bytes);
    values = args.tensor<uint8_t>("values", qkv.value_elements(slots) * bytes);
  }

  void attach_to(Attention& op) const {
    op.keys = keys, op.values = values, op.format = format;
    op.block_size = block_size, op.slots = slots;
  }
};

// The keys that each row attends to, where there is no cache. Positions count from the start of the
// row's sequence, so its result does not depend on the other sequences that are packed with it.
struct Mask {
  ArenaValue sequences;
  bool causal;
  int window, ahead;

  struct Layout {
    std::vector<Segment> segments, key_segments;
    Integers positions, begins, ends;
  };

  Mask(Args args, const Qkv& qkv)
      : sequences(args.has("sequences") ? args.rowwise("sequences") : ArenaValue{}),
        causal(args.flag("causal")),
        window(args.has("window") ? args.size("window") : kMaxSize),
        ahead(args.has("ahead") ? args.size("ahead", 0) : kMaxSize) {
    require(qkv.k.same_rows(qkv.q) || (!sequences.data && qkv.k.extent == Value::kFixed),
            "'k' has the wrong rows");
  }

  Layout layout(int queries, int keys) const {
    if (!sequences.data) {
      return {
          {{0, queries}}, {{0, keys}}, arange(keys), Integers(queries), Integers(queries, keys)};
    }
    Layout layout;
    for (int first = 0, end = 0; first < queries; first = end) {
      while (end < queries && sequences.integer(end) == sequences.integer(first)) ++end;
      layout.segments.push_back({first, end - first});
      for (int position = 0; position < end - first; ++position) {
        layout.positions.push_back(position);
        layout.begins.push_back(std::max(0, position - window + 1));
        layout.ends.push_back(std::min(position + 1 + (causal ? 0 : ahead), end - first));
      }
    }
    layout.key_segments = layout.segments;
    return layout;
  }
};

// Spells out a table of [distances][heads] for every distance within the step's longest sequence.
std::vector<float> expand_bias(Rows table, const std::vector<Segment>& segments, Attention& op) {
  const int reach = std::ranges::max(segments, {}, &Segment::rows).rows + kKeyTile;
  op.bias_stride = 2 * reach;
  std::vector<float> bias(op.bias_stride * table.width);
  for (int distance = -reach; distance < reach; ++distance) {
    const float* row = table[std::clamp(table.count / 2 + distance, 0, table.count - 1)];
    for (int head = 0; head < table.width; ++head) {
      bias[head * op.bias_stride + reach + distance] = row[head];
    }
  }
  op.bias = bias.data() + reach;
  return bias;
}

// Splits a step's rows by sequence, and checks that every position they touch has a block.
std::vector<Segment> find_segments(const Step& step, const Integers& sequences, size_t block_pool,
                                   int num_blocks, const Attention& op) {
  require(block_pool < step.block_tables.size(), "the step lacks a pool's block tables");
  std::vector<Segment> segments;
  for (int first = 0, end; first < op.q.count; first = end) {
    const size_t sequence = sequences[first];
    require(sequence < step.block_tables[block_pool].size(), "a row's sequence has no block table");
    const auto table = step.block_tables[block_pool][sequence];
    int min_begin = op.begins[first], max_end = 0;
    for (end = first; end < op.q.count && sequences[end] == sequences[first]; ++end) {
      min_begin = std::min(min_begin, op.begins[end]);
      max_end = std::max(max_end, op.ends[end]);
    }
    for (size_t i = min_begin / op.block_size; i < size_t(ceil_div(max_end, op.block_size)); ++i) {
      require(i < table.size() && table[i] >= 0 && table[i] < num_blocks,
              "a position has no block");
    }
    segments.push_back({first, end - first, table.data()});
  }
  return segments;
}

}  // namespace

Op paged_attention(Args args) {
  const Qkv qkv(args);
  const KvCache cache(args, qkv);
  const ArenaValue index = args.has("index") ? args.rowwise("index") : ArenaValue{};
  const ArenaValue row_positions = args.input("positions");
  const ArenaValue row_ends = args.has("ends") ? args.input("ends") : ArenaValue{};
  const int window = args.has("window") ? args.size("window") : kMaxSize;
  const int block_pool = args.size("pool", 0), heads = qkv.q.width / qkv.head_dim;
  const float* sinks = args.has("sinks") ? args.tensor<const float>("sinks", heads) : nullptr;
  require(index.data || qkv.k.same_rows(qkv.q), "'k' has the wrong rows");
  require(row_positions.same_rows(qkv.k) && (!row_ends.data || row_ends.same_rows(qkv.k)),
          "'positions' or 'ends' has the wrong rows");
  return [=](const Context& c) {
    Attention op = qkv.kernel_args(c.step);
    const size_t count = op.q.count, step_rows = op.k.count;
    require(c.step.sequences.size() == step_rows, "the step lacks rows");
    if (count == 0) return;
    if (index.data) op.k.count = 0;  // an earlier op has stored them
    op.sinks = sinks;
    Integers sequences(count), positions(count), begins(count), ends(count);
    for (size_t row = 0; row < count; ++row) {
      const size_t source = index.data ? index.integer(row) : row;
      require(source < step_rows, "a wanted row is missing");
      sequences[row] = c.step.sequences[source];
      positions[row] = row_positions.integer(source);
      ends[row] = row_ends.data ? row_ends.integer(source) : int64_t{positions[row]} + 1;
      require(positions[row] >= 0 && positions[row] < ends[row] && ends[row] <= kMaxSize,
              "a position is out of range");
      begins[row] = std::max(0, positions[row] - window + 1);
    }
    op.positions = positions.data(), op.begins = begins.data(), op.ends = ends.data();
    cache.attach_to(op);
    const std::vector<Segment> segments =
        find_segments(c.step, sequences, block_pool, cache.num_blocks, op);
    op.segments = op.key_segments = segments.data(), op.num_segments = segments.size();
    c.kernels.attention(op, c.pool);
  };
}

// The encoder's output for one source text fills one cache block. That text's beams are consecutive
// rows, and so share each read of its keys.
Op cross_attention(Args args) {
  const Qkv qkv(args);
  const KvCache cache(args, qkv);
  const ArenaValue slots = args.rowwise("slots"), row_ends = args.rowwise("ends");
  require(qkv.k.rows <= cache.block_size, "a source does not fit its block");
  return [=](const Context& c) {
    Attention op = qkv.kernel_args(c.step);
    const int count = op.q.count;
    if (count == 0) return;
    const Integers positions = arange(op.k.count), begins(count);
    Integers blocks(count), ends(count);
    std::vector<Segment> segments;
    for (int row = 0; row < count; ++row) {
      blocks[row] = slots.integer(row);
      ends[row] = row_ends.integer(row);
      require(blocks[row] >= 0 && blocks[row] < cache.num_blocks && ends[row] > 0 &&
                  ends[row] <= cache.block_size,
              "a source is out of range");
      if (row == 0 || blocks[row] != blocks[row - 1]) segments.push_back({row, 0, &blocks[row]});
      ++segments.back().rows;
    }
    const Segment source{0, op.k.count, blocks.data()};
    op.positions = positions.data(), op.begins = begins.data(), op.ends = ends.data();
    op.segments = segments.data(), op.num_segments = segments.size(), op.key_segments = &source;
    cache.attach_to(op);
    c.kernels.attention(op, c.pool);
  };
}

// Attention with no KV cache. The kernel gets a temporary one, where each sequence starts a tile.
Op attention(Args args) {
  const Qkv qkv(args);
  const Mask mask(args, qkv);
  const bool quantized = args.flag("quantized");
  const bool is_masked = mask.causal || args.has("window") || args.has("ahead");
  require(!quantized || !(is_masked || qkv.softcap || !qkv.k.same_rows(qkv.q)),
          "quantized attention takes no mask");
  const ArenaValue bias = args.has("bias") ? args.input("bias") : ArenaValue{};
  require(!bias.data || (bias.extent == Value::kFixed && bias.width == qkv.q.width / qkv.head_dim &&
                         qkv.k.same_rows(qkv.q)),
          "'bias' has the wrong shape");
  require(!quantized || qkv.head_dim <= kMaxInt16HeadDim, "quantized heads are wider than 256");
  return [=](const Context& c) {
    Attention op = qkv.kernel_args(c.step);
    if (op.q.count == 0) return;
    Mask::Layout layout = mask.layout(op.q.count, op.k.count);
    std::vector<float> expanded;
    if (bias.data) expanded = expand_bias(bias.view(c.step), layout.segments, op);
    if (quantized) {
      for (const Segment& segment : layout.segments) {
        Attention part = op;
        for (Rows* rows : {&part.q, &part.k, &part.v, &part.out}) {
          rows->data = (*rows)[segment.first_row];
          rows->count = segment.rows;
        }
        c.kernels.int16_attention(part, c.pool);
      }
      return;
    }
    const Integers blocks = arange(op.k.count / kKeyTile + layout.segments.size());
    for (size_t i = 0; i < layout.segments.size(); ++i) {
      layout.segments[i].block_table = layout.key_segments[i].block_table =
          &blocks[op.slots / kKeyTile];
      op.slots += round_up(layout.key_segments[i].rows, kKeyTile);
    }
    op.positions = layout.positions.data();
    op.begins = layout.begins.data(), op.ends = layout.ends.data();
    op.segments = layout.segments.data(), op.key_segments = layout.key_segments.data();
    op.num_segments = layout.segments.size(), op.format = Format::float32, op.block_size = kKeyTile;
    const size_t keys = qkv.key_elements(op.slots), values = qkv.value_elements(op.slots);
    op.keys = c.pool.inputs.reserve((keys + values) * sizeof(float));
    op.values = static_cast<float*>(op.keys) + keys;
    c.kernels.attention(op, c.pool);
  };
}

// The softmax weights themselves. They are only for inspection, so this is not tuned.
Op attention_weights(Args args) {
  const Qkv qkv(args, false);
  const Mask mask(args, qkv);
  const int keys = args.size("keys"), dim = qkv.head_dim, gqa_ratio = qkv.q.width / qkv.k.width;
  require(qkv.out.width == int64_t{keys} * (qkv.q.width / dim), "the output has the wrong width");
  return [=](const Context& c) {
    const Attention op = qkv.kernel_args(c.step);
    const Mask::Layout layout = mask.layout(op.q.count, op.k.count);
    for (int end : layout.ends) require(end <= keys, "a sequence has too many keys");
    for_each_row(op.out, c.pool, [&](int row) {
      const int first = mask.sequences.data ? row - layout.positions[row] : 0;
      std::fill_n(op.out[row], op.out.width, 0.f);
      for (int head = 0; head < op.q.width / dim; ++head) {
        const std::span weights(op.out[row] + head * keys, layout.ends[row]);
        const float* q = op.q[row] + head * dim;
        for (size_t key = 0; key < weights.size(); ++key) {
          const float* k = op.k[first + key] + head / gqa_ratio * dim;
          weights[key] = op.scale * std::inner_product(q, q + dim, k, 0.f);
        }
        const float max_score = *std::ranges::max_element(weights);
        float total = 0;
        for (float& weight : weights) {
          weight = std::exp(weight - max_score);
          total += weight;
        }
        for (float& weight : weights) weight /= total;
      }
    });
  };
}

}  // namespace rbln
