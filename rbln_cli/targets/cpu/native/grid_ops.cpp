// The ops whose rows are a 2-D grid in row-major order: pixels, patches or a feature map.
#include <array>

#include "ops.h"

namespace rbln {
namespace {

// Output pixels in one block of a convolution: few enough that their inputs stay in L3.
constexpr int kConvolutionRows = 1024;
constexpr int kThreadRows = 96;  // the fewest for each thread, or it would wait on the weights
constexpr int kTaps = 9;

struct Grid {
  ArenaValue x;
  int64_t columns, height;

  explicit Grid(Args args)
      : x(args.fixed("x")), columns(args.size("columns")), height(x.rows / columns) {
    require(height * columns == x.rows, "the rows are not a grid");
  }
};

// Each `factor` x `factor` cell becomes one row: its pixels concatenated, or their mean.
Op merge_cells(Args args, bool average) {
  const Grid grid(args);
  const ArenaValue out = args.out;
  const int64_t factor = args.size("factor"), out_columns = grid.columns / factor;
  require(out.rows == grid.height / factor * out_columns &&
              out.width == (average ? 1 : factor * factor) * grid.x.width,
          "the output does not fit the grid");
  return [=](const Context& c) {
    const Rows from = grid.x.view(c.step), rows = out.view(c.step);
    c.pool.run(rows.count, [&](int cell, void*) {
      float* to = rows[cell];
      std::fill_n(to, rows.width, 0.f);
      for (int i = 0; i < factor * factor; ++i) {
        const float* pixel = from[(cell / out_columns * factor + i / factor) * grid.columns +
                                  cell % out_columns * factor + i % factor];
        float* sum = average ? to : to + i * from.width;
        std::transform(sum, sum + from.width, pixel, sum, std::plus());
      }
      if (average) std::for_each(to, to + rows.width, [&](float& sum) { sum /= factor * factor; });
    });
  };
}

// The input pixels along one axis that an output pixel is interpolated from.
struct Taps {
  std::array<int, 4> index;
  std::array<float, 4> weight;
};

// Follows the float32 arithmetic of torch.nn.functional.interpolate.
std::vector<Taps> find_taps(int inputs, int outputs, bool cubic, bool align_corners) {
  const auto near = [](float x) { return (1.25f * x - 2.25f) * x * x + 1; };
  const auto far = [](float x) { return ((-0.75f * x + 3.75f) * x - 6) * x + 3; };
  const float step =
      align_corners ? float(inputs - 1) / std::max(1, outputs - 1) : float(inputs) / outputs;
  std::vector<Taps> taps(outputs);
  for (int i = 0; i < outputs; ++i) {
    const float source = align_corners ? step * i : step * (i + 0.5f) - 0.5f;
    const int below = std::floor(source);
    const float t = source - below;
    for (int tap = 0; tap < 4; ++tap)
      taps[i].index[tap] = std::clamp(below + tap - cubic, 0, inputs - 1);
    taps[i].weight = cubic ? std::array{far(1 + t), near(t), near(1 - t), far(2 - t)}
                           : std::array{1 - t, t, 0.f, 0.f};
  }
  return taps;
}

// As torch.nn.functional.interpolate finds them, for its mode `nearest`.
std::vector<Taps> nearest_taps(int inputs, int outputs) {
  std::vector<Taps> taps(outputs);
  for (int i = 0; i < outputs; ++i) {
    taps[i] = {{std::min(int(i * (float(inputs) / outputs)), inputs - 1)}, {1}};
  }
  return taps;
}

Rows slice(const Rows& rows, int64_t first, int count) {
  return {rows.data ? rows[first] : nullptr, count, rows.width, rows.stride};
}

// Returns the run of pixels that some of a convolution's outputs read, and fills in `sources`: each
// output's nine places in that run, or -1 for padding.
Rows find_sources(const Grid& grid, const Rows& pixels, int stride, int first, int count,
                  std::vector<int32_t>& sources) {
  const int64_t out_columns = ceil_div(grid.columns, stride);
  const auto centre = [&](int64_t row) {
    return std::pair(row / out_columns * stride, row % out_columns * stride);
  };
  const auto [top, left] = centre(first);
  const auto [bottom, right] = centre(first + count - 1);
  const int64_t begin = std::max<int64_t>(0, (top - 1) * grid.columns + left - 1);
  const int64_t end = std::min<int64_t>(pixels.count, (bottom + 1) * grid.columns + right + 2);
  sources.clear();
  for (int row = first; row < first + count; ++row) {
    const auto [centre_y, centre_x] = centre(row);
    for (int64_t y = centre_y - 1; y <= centre_y + 1; ++y) {
      for (int64_t x = centre_x - 1; x <= centre_x + 1; ++x) {
        const bool is_inside = y >= 0 && y < grid.height && x >= 0 && x < grid.columns;
        sources.push_back(is_inside ? y * grid.columns + x - begin : -1);
      }
    }
  }
  return slice(pixels, begin, end - begin);
}

// Each output's inputs side by side, for pixels that do not fill the kernel's groups.
Rows im2col(const Rows& pixels, const std::vector<int32_t>& sources, ThreadPool& pool) {
  auto* data = pool.gathered.reserve(sizeof(float) * sources.size() * pixels.width);
  const int depth = kTaps * pixels.width;
  const Rows patches{static_cast<float*>(data), int(sources.size() / kTaps), depth, size_t(depth)};
  for_each_row(patches, pool, [&](int row) {
    for (int tap = 0; tap < kTaps; ++tap) {
      float* to = patches[row] + tap * pixels.width;
      if (const int source = sources[row * kTaps + tap]; source < 0) {
        std::fill_n(to, pixels.width, 0.f);
      } else {
        std::copy_n(pixels[source], pixels.width, to);
      }
    }
  });
  return patches;
}

}  // namespace

Op average_pool(Args args) { return merge_cells(args, true); }
Op space_to_depth(Args args) { return merge_cells(args, false); }

Op depth_to_space(Args args) {
  const Grid grid(args);
  const ArenaValue out = args.out;
  const int64_t factor = args.size("factor"), out_columns = grid.columns * factor;
  require(factor <= 1024 && out.rows == grid.x.rows * factor * factor &&
              grid.x.width == out.width * factor * factor,
          "the output does not fit the grid");
  return [=](const Context& c) {
    const Rows from = grid.x.view(c.step), rows = out.view(c.step);
    for_each_row(rows, c.pool, [&](int row) {
      const int64_t y = row / out_columns, x = row % out_columns;
      const float* cell = from[y / factor * grid.columns + x / factor];
      std::copy_n(cell + (y % factor * factor + x % factor) * rows.width, rows.width, rows[row]);
    });
  };
}

Op resize(Args args) {
  const Grid grid(args);
  const ArenaValue out = args.out;
  const int height = args.size("height"), width = args.size("width");
  const bool cubic = args.text("mode") == "bicubic", aligned = args.flag("align_corners");
  const bool nearest = args.text("mode") == "nearest";
  require(cubic || nearest || args.text("mode") == "bilinear", "unknown mode");
  require(out.rows == int64_t{height} * width && out.width == grid.x.width,
          "the output does not fit the grid");
  const auto taps_of = [&](int inputs, int outputs) {
    return nearest ? nearest_taps(inputs, outputs) : find_taps(inputs, outputs, cubic, aligned);
  };
  const int taps = nearest ? 1 : cubic ? 4 : 2;
  return [=, y_taps = taps_of(grid.height, height),
          x_taps = taps_of(grid.columns, width)](const Context& c) {
    const Rows from = grid.x.view(c.step), rows = out.view(c.step);
    for_each_row(rows, c.pool, [&](int row) {
      const Taps &y = y_taps[row / width], &x = x_taps[row % width];
      float* to = rows[row];
      std::fill_n(to, rows.width, 0.f);
      for (int i = 0; i < taps * taps; ++i) {
        const float* pixel = from[y.index[i / taps] * grid.columns + x.index[i % taps]];
        const float weight = y.weight[i / taps] * x.weight[i % taps];
        for (int k = 0; k < rows.width; ++k) to[k] += weight * pixel[k];
      }
    });
  };
}

// A 3 x 3 convolution with zero padding, as the linear kernel over each output's nine inputs.
Op convolution(Args args) {
  const Grid grid(args);
  const ArenaValue out = args.out, residual = args.optional("residual");
  const int stride = args.size("stride"), out_columns = ceil_div(grid.columns, stride);
  const int depth = kTaps * grid.x.width;
  require(depth <= 1 << 16 && out.rows == ceil_div(grid.height, stride) * out_columns,
          "the output does not fit the grid");
  const Matrix weight = read_matrix(args, out.width, depth);
  require(!weight.remainder, "a convolution has no remainder");
  return [=, bias = read_bias(args, out.width)](const Context& c) {
    const Rows from = grid.x.view(c.step), rows = out.view(c.step), added = residual.view(c.step);
    const int block = std::max(kConvolutionRows, kThreadRows * c.pool.threads());
    std::vector<int32_t> sources;
    for (int first = 0; first < rows.count; first += block) {
      const int count = std::min(block, rows.count - first);
      const Rows inputs = find_sources(grid, from, stride, first, count, sources);
      Linear op{inputs,
                slice(rows, first, count),
                slice(added, first, count),
                weight,
                bias,
                nullptr,
                Activation::none,
                false};
      if (from.width % kGroup == 0) {
        op.sources = sources.data(), op.taps = kTaps;
      } else {
        op.x = im2col(inputs, sources, c.pool);
      }
      c.kernels.linear(op, c.pool);
    }
  };
}

Op group_norm(Args args) {
  const ArenaValue x = args.fixed("x"), out = args.out;
  const int groups = args.size("groups");
  require(x.same_shape(out) && x.width % groups == 0, "the groups do not divide the row");
  return [=, weight = args.tensor<const float>("weight", x.width),
          bias = args.tensor<const float>("bias", x.width), eps = args.number("eps"),
          activation = read_activation(args)](const Context& c) {
    c.kernels.group_norm({x.view(c.step), out.view(c.step), weight, bias, groups, eps, activation},
                         c.pool);
  };
}

}  // namespace rbln
