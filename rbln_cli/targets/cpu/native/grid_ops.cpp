// The ops whose rows are a 2-D grid in row-major order: pixels, patches or a feature map.
#include <array>

#include "ops.h"

namespace rbln {
namespace {

// Output pixels in one im2col block: few enough that it and the kernel's copy of it stay in L3.
constexpr int kConvolutionRows = 1024;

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
  require(cubic || args.text("mode") == "bilinear", "unknown mode");
  require(out.rows == int64_t{height} * width && out.width == grid.x.width,
          "the output does not fit the grid");
  return [=, taps = cubic ? 4 : 2, y_taps = find_taps(grid.height, height, cubic, aligned),
          x_taps = find_taps(grid.columns, width, cubic, aligned)](const Context& c) {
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

// A 3 x 3 convolution with zero padding, as im2col followed by the linear kernel.
Op convolution(Args args) {
  const Grid grid(args);
  const ArenaValue out = args.out;
  const int stride = args.size("stride"), out_columns = ceil_div(grid.columns, stride);
  const int depth = 9 * grid.x.width;
  require(depth <= 1 << 16 && out.rows == ceil_div(grid.height, stride) * out_columns,
          "the output does not fit the grid");
  const Matrix weight = read_matrix(args, out.width, depth);
  require(!weight.remainder, "a convolution has no remainder");
  return [=, bias = read_bias(args, out.width)](const Context& c) {
    const Rows from = grid.x.view(c.step), rows = out.view(c.step);
    auto* scratch =
        static_cast<float*>(c.pool.partials.reserve(sizeof(float) * kConvolutionRows * depth));
    for (int first = 0; first < rows.count; first += kConvolutionRows) {
      const Rows patches{scratch, std::min(kConvolutionRows, rows.count - first), depth,
                         size_t(depth)};
      for_each_row(patches, c.pool, [&](int row) {
        for (int i = 0; i < 9; ++i) {
          const int64_t y = (first + row) / out_columns * stride + i / 3 - 1;
          const int64_t x = (first + row) % out_columns * stride + i % 3 - 1;
          float* to = patches[row] + i * from.width;
          if (y < 0 || y >= grid.height || x < 0 || x >= grid.columns) {
            std::fill_n(to, from.width, 0.f);
          } else {
            std::copy_n(from[y * grid.columns + x], from.width, to);
          }
        }
      });
      const Rows part{rows[first], patches.count, rows.width, rows.stride};
      c.kernels.linear({patches, part, {}, weight, bias, nullptr, Activation::none, false}, c.pool);
    }
  };
}

}  // namespace rbln
