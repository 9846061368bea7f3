// The kinds of attention. They differ in where keys are kept and which a row sees; one kernel, over
// a paged cache, serves them all.
#include <numeric>

#include "ops.h"

namespace rbln {
namespace {

using Integers = std::vector<int32_t>;

Integers counting(size_t count) {
  Integers numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

struct Heads {
  Placed q, k, v, out;
  int head_dim;
  float scale, softcap;

  explicit Heads(Reader in, bool has_values = true)
      : q(has_values ? in.like_output("q") : in.rowwise("q")),
        k(in.input("k")),
        v(has_values ? in.input("v") : k),
        out(in.out),
        head_dim(in.size("head_dim")),
        scale(in.number("scale")),
        softcap(in.has("softcap") ? in.number("softcap") : 0) {
    require(head_dim <= kMaxHeadDim, "heads are wider than 256");
    require(k.same_shape(v) && k.width % head_dim == 0 && q.width % k.width == 0,
            "q, k and v do not divide into heads");
    require(int64_t{q.rows} * (q.width / head_dim) <= 16 * kMaxSize, "too many queries");
  }

  size_t key_elements(size_t slots) const { return slots * k.width; }
  size_t value_elements(size_t slots) const {
    return slots * (k.width / head_dim) * round_up(head_dim, kKeyTile);
  }

  Attention in(const Step& step) const {
    Attention op{};
    op.q = q.in(step), op.k = k.in(step), op.v = v.in(step), op.out = out.in(step);
    op.head_dim = head_dim, op.scale = scale, op.softcap = softcap;
    return op;
  }
};

// Keys and values that outlive a step.
struct Cache {
  int block_size, num_blocks;
  Format format;
  size_t slots;
  void *keys, *values;

  Cache(Reader in, const Heads& heads)
      : block_size(in.size("block_size")),
        num_blocks(in.size("num_blocks")),
        format(parse_format(in.text("cache_format"))),
        slots(round_up(int64_t{block_size} * num_blocks, kKeyTile)) {
    require(!is_quantized(format) && format != Format::bfloat16, "unknown cache format");
    require(slots <= 64 * kMaxSize, "the cache has too many slots");
    keys = in.tensor<uint8_t>("keys", heads.key_elements(slots) * element_bytes(format));
    values = in.tensor<uint8_t>("values", heads.value_elements(slots) * element_bytes(format));
  }

  void lend_to(Attention& op) const {
    op.keys = keys, op.values = values, op.format = format;
    op.block_size = block_size, op.slots = slots;
  }
};

// Which keys each row sees, where there is no cache. Positions count from the start of a sequence,
// so a row's result does not depend on the sequences beside it.
struct Visibility {
  Placed sequences;
  bool causal;
  int window;

  struct Layout {
    std::vector<Run> runs, key_runs;
    Integers positions, begins, ends;
  };

  Visibility(Reader in, const Heads& heads)
      : sequences(in.has("sequences") ? in.rowwise("sequences") : Placed{}),
        causal(in.flag("causal")),
        window(in.has("window") ? in.size("window") : kMaxSize) {
    require(sequences.data ? heads.k.same_rows(heads.q) : heads.k.extent == Value::kFixed,
            "'k' has the wrong rows");
  }

  Layout in(int queries, int keys) const {
    if (!sequences.data) {
      return {
          {{0, queries}}, {{0, keys}}, counting(keys), Integers(queries), Integers(queries, keys)};
    }
    Layout found;
    for (int first = 0, end = 0; first < queries; first = end) {
      while (end < queries && sequences.integer(end) == sequences.integer(first)) ++end;
      found.runs.push_back({first, end - first});
      for (int position = 0; position < end - first; ++position) {
        found.positions.push_back(position);
        found.begins.push_back(std::max(0, position - window + 1));
        found.ends.push_back(causal ? position + 1 : end - first);
      }
    }
    found.key_runs = found.runs;
    return found;
  }
};

// Splits a step's rows by sequence, and checks that every position they touch has a block.
std::vector<Run> find_runs(const Step& step, size_t pool, int num_blocks, const Attention& op) {
  require(pool < step.block_tables.size(), "the step lacks a pool's block tables");
  std::vector<Run> runs;
  for (int first = 0, end; first < op.q.count; first = end) {
    const size_t sequence = step.sequences[first];
    require(sequence < step.block_tables[pool].size(), "a row's sequence has no block table");
    const auto table = step.block_tables[pool][sequence];
    int lowest = op.begins[first], highest = 0;
    for (end = first; end < op.q.count && step.sequences[end] == step.sequences[first]; ++end) {
      lowest = std::min(lowest, op.begins[end]);
      highest = std::max(highest, op.ends[end]);
    }
    for (size_t i = lowest / op.block_size; i < size_t(ceil_div(highest, op.block_size)); ++i) {
      require(i < table.size() && table[i] >= 0 && table[i] < num_blocks,
              "a position has no block");
    }
    runs.push_back({first, end - first, table.data()});
  }
  return runs;
}

}  // namespace

Op paged_attention(Reader in) {
  const Heads heads(in);
  const Cache cache(in, heads);
  const Placed positions = in.rowwise("positions"), limits = in.rowwise("ends");
  const int window = in.has("window") ? in.size("window") : kMaxSize, pool = in.size("pool", 0);
  require(heads.k.same_rows(heads.q), "'k' has the wrong rows");
  return [=](const Context& c) {
    Attention op = heads.in(c.step);
    const size_t count = op.q.count;
    require(c.step.sequences.size() == count, "the step lacks rows");
    Integers own(count), begins(count), ends(count);
    for (size_t row = 0; row < count; ++row) {
      own[row] = positions.integer(row), ends[row] = limits.integer(row);
      require(own[row] >= 0 && own[row] < ends[row] && ends[row] <= kMaxSize,
              "a position is out of range");
      begins[row] = std::max(0, own[row] - window + 1);
    }
    op.positions = own.data(), op.begins = begins.data(), op.ends = ends.data();
    cache.lend_to(op);
    const std::vector<Run> runs = find_runs(c.step, pool, cache.num_blocks, op);
    op.runs = op.key_runs = runs.data(), op.num_runs = runs.size();
    c.kernels.attention(op, c.pool);
  };
}

// A source has one block. Its beams are neighbours, and so share each read of its keys.
Op cross_attention(Reader in) {
  const Heads heads(in);
  const Cache cache(in, heads);
  const Placed slots = in.rowwise("slots"), limits = in.rowwise("ends");
  require(heads.k.rows <= cache.block_size, "a source does not fit its block");
  return [=](const Context& c) {
    Attention op = heads.in(c.step);
    const int count = op.q.count;
    if (count == 0) return;
    const Integers positions = counting(op.k.count), begins(count);
    Integers blocks(count), ends(count);
    std::vector<Run> runs;
    for (int row = 0; row < count; ++row) {
      blocks[row] = slots.integer(row), ends[row] = limits.integer(row);
      require(blocks[row] >= 0 && blocks[row] < cache.num_blocks && ends[row] > 0 &&
                  ends[row] <= cache.block_size,
              "a source is out of range");
      if (row == 0 || blocks[row] != blocks[row - 1]) runs.push_back({row, 0, &blocks[row]});
      ++runs.back().rows;
    }
    const Run source{0, op.k.count, blocks.data()};
    op.positions = positions.data(), op.begins = begins.data(), op.ends = ends.data();
    op.runs = runs.data(), op.num_runs = runs.size(), op.key_runs = &source;
    cache.lend_to(op);
    c.kernels.attention(op, c.pool);
  };
}

// Over a cache in scratch memory, in which each sequence starts a tile.
Op attention(Reader in) {
  const Heads heads(in);
  const Visibility visibility(in, heads);
  const bool quantized = in.flag("quantized");
  require(!quantized || !(visibility.causal || in.has("window") || heads.softcap ||
                          !heads.k.same_rows(heads.q)),
          "quantized attention takes no mask");
  return [=](const Context& c) {
    Attention op = heads.in(c.step);
    if (op.q.count == 0) return;
    Visibility::Layout layout = visibility.in(op.q.count, op.k.count);
    if (quantized) {
      for (const Run& run : layout.runs) {
        Attention own = op;
        for (Rows* rows : {&own.q, &own.k, &own.v, &own.out}) {
          rows->data = (*rows)[run.first_row], rows->count = run.rows;
        }
        c.kernels.int16_attention(own, c.pool);
      }
      return;
    }
    const Integers blocks = counting(op.k.count / kKeyTile + layout.runs.size());
    for (size_t i = 0; i < layout.runs.size(); ++i) {
      layout.runs[i].blocks = layout.key_runs[i].blocks = &blocks[op.slots / kKeyTile];
      op.slots += round_up(layout.key_runs[i].rows, kKeyTile);
    }
    op.positions = layout.positions.data();
    op.begins = layout.begins.data(), op.ends = layout.ends.data();
    op.runs = layout.runs.data(), op.key_runs = layout.key_runs.data();
    op.num_runs = layout.runs.size(), op.format = Format::float32, op.block_size = kKeyTile;
    const size_t keys = heads.key_elements(op.slots), values = heads.value_elements(op.slots);
    op.keys = c.pool.operands.reserve((keys + values) * sizeof(float));
    op.values = static_cast<float*>(op.keys) + keys;
    c.kernels.attention(op, c.pool);
  };
}

// For looking at, so not tuned.
Op attention_weights(Reader in) {
  const Heads heads(in, false);
  const Visibility visibility(in, heads);
  const int keys = in.size("keys"), dim = heads.head_dim, sharing = heads.q.width / heads.k.width;
  require(heads.out.width == int64_t{keys} * (heads.q.width / dim),
          "the output has the wrong width");
  return [=](const Context& c) {
    const Attention op = heads.in(c.step);
    const Visibility::Layout layout = visibility.in(op.q.count, op.k.count);
    for (int end : layout.ends) require(end <= keys, "a sequence has too many keys");
    for_each_row(op.out, c.pool, [&](int row) {
      const int first = visibility.sequences.data ? row - layout.positions[row] : 0;
      std::fill_n(op.out[row], op.out.width, 0.f);
      for (int head = 0; head < op.q.width / dim; ++head) {
        const std::span weights(op.out[row] + head * keys, layout.ends[row]);
        const float* q = op.q[row] + head * dim;
        for (size_t key = 0; key < weights.size(); ++key) {
          weights[key] = op.scale * std::inner_product(
                                        q, q + dim, op.k[first + key] + head / sharing * dim, 0.f);
        }
        const float peak = *std::ranges::max_element(weights);
        float total = 0;
        for (float& weight : weights) total += weight = std::exp(weight - peak);
        for (float& weight : weights) weight /= total;
      }
    });
  };
}

}  // namespace rbln
