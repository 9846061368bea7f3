// The ops whose rows are a grid, row by row: an image's pixels, its patches, or a feature map.
#include <array>

#include "ops.h"

namespace rbln {
namespace {

// Outputs whose neighbourhoods are laid out at once: they and their copy in the kernel stay in L3.
constexpr int kConvolutionRows = 1024;

struct Grid {
  Placed x;
  int64_t columns, lines;

  explicit Grid(Reader in)
      : x(in.fixed("x")), columns(in.size("columns")), lines(x.rows / columns) {
    require(lines * columns == x.rows, "the rows are not a grid");
  }
};

// Each `factor` x `factor` cell becomes one row: its members side by side, or their mean.
Op merge_cells(Reader in, bool average) {
  const Grid grid(in);
  const Placed out = in.out;
  const int64_t factor = in.size("factor"), across = grid.columns / factor;
  require(out.rows == grid.lines / factor * across &&
              out.width == (average ? 1 : factor * factor) * grid.x.width,
          "the output does not fit the grid");
  return [=](const Context& c) {
    const Rows from = grid.x.in(c.step), rows = out.in(c.step);
    c.pool.run(rows.count, [&](int cell, void*) {
      float* to = rows[cell];
      std::fill_n(to, rows.width, 0.f);
      for (int i = 0; i < factor * factor; ++i) {
        const float* member = from[(cell / across * factor + i / factor) * grid.columns +
                                   cell % across * factor + i % factor];
        float* sum = average ? to : to + i * from.width;
        std::transform(sum, sum + from.width, member, sum, std::plus());
      }
      if (average) std::for_each(to, to + rows.width, [&](float& sum) { sum /= factor * factor; });
    });
  };
}

// The inputs along one axis that an output is made of.
struct Taps {
  std::array<int, 4> index;
  std::array<float, 4> weight;
};

// torch's arithmetic, in float32.
std::vector<Taps> find_taps(int inputs, int outputs, bool cubic, bool align_corners) {
  const auto near = [](float x) { return (1.25f * x - 2.25f) * x * x + 1; };
  const auto far = [](float x) { return ((-0.75f * x + 3.75f) * x - 6) * x + 3; };
  const float step =
      align_corners ? float(inputs - 1) / std::max(1, outputs - 1) : float(inputs) / outputs;
  std::vector<Taps> found(outputs);
  for (int i = 0; i < outputs; ++i) {
    const float place = align_corners ? step * i : step * (i + 0.5f) - 0.5f;
    const int below = std::floor(place);
    const float t = place - below;
    for (int tap = 0; tap < 4; ++tap)
      found[i].index[tap] = std::clamp(below + tap - cubic, 0, inputs - 1);
    found[i].weight = cubic ? std::array{far(1 + t), near(t), near(1 - t), far(2 - t)}
                            : std::array{1 - t, t, 0.f, 0.f};
  }
  return found;
}

}  // namespace

Op average_pool(Reader in) { return merge_cells(in, true); }
Op space_to_depth(Reader in) { return merge_cells(in, false); }

Op depth_to_space(Reader in) {
  const Grid grid(in);
  const Placed out = in.out;
  const int64_t factor = in.size("factor"), across = grid.columns * factor;
  require(factor <= 1024 && out.rows == grid.x.rows * factor * factor &&
              grid.x.width == out.width * factor * factor,
          "the output does not fit the grid");
  return [=](const Context& c) {
    const Rows from = grid.x.in(c.step), rows = out.in(c.step);
    for_each_row(rows, c.pool, [&](int row) {
      const int64_t y = row / across, x = row % across;
      const float* cell = from[y / factor * grid.columns + x / factor];
      std::copy_n(cell + (y % factor * factor + x % factor) * rows.width, rows.width, rows[row]);
    });
  };
}

Op resize(Reader in) {
  const Grid grid(in);
  const Placed out = in.out;
  const int height = in.size("height"), width = in.size("width");
  const bool cubic = in.text("mode") == "bicubic", aligned = in.flag("align_corners");
  require(cubic || in.text("mode") == "bilinear", "unknown mode");
  require(out.rows == int64_t{height} * width && out.width == grid.x.width,
          "the output does not fit the grid");
  return [=, taps = cubic ? 4 : 2, down = find_taps(grid.lines, height, cubic, aligned),
          across = find_taps(grid.columns, width, cubic, aligned)](const Context& c) {
    const Rows from = grid.x.in(c.step), rows = out.in(c.step);
    for_each_row(rows, c.pool, [&](int row) {
      const Taps &y = down[row / width], &x = across[row % width];
      float* to = rows[row];
      std::fill_n(to, rows.width, 0.f);
      for (int i = 0; i < taps * taps; ++i) {
        const float* member = from[y.index[i / taps] * grid.columns + x.index[i % taps]];
        const float weight = y.weight[i / taps] * x.weight[i % taps];
        for (int k = 0; k < rows.width; ++k) to[k] += weight * member[k];
      }
    });
  };
}

// A linear over each output's 3 x 3 neighbourhood.
Op convolution(Reader in) {
  const Grid grid(in);
  const Placed out = in.out;
  const int stride = in.size("stride"), across = ceil_div(grid.columns, stride),
            depth = 9 * grid.x.width;
  require(depth <= 1 << 16 && out.rows == ceil_div(grid.lines, stride) * across,
          "the output does not fit the grid");
  const Matrix weight = read_matrix(in, out.width, depth);
  require(!weight.remainder, "a convolution has no remainder");
  return [=, bias = read_bias(in, out.width)](const Context& c) {
    const Rows from = grid.x.in(c.step), rows = out.in(c.step);
    auto* scratch =
        static_cast<float*>(c.pool.partials.reserve(sizeof(float) * kConvolutionRows * depth));
    for (int first = 0; first < rows.count; first += kConvolutionRows) {
      const Rows laid_out{scratch, std::min(kConvolutionRows, rows.count - first), depth,
                          size_t(depth)};
      for_each_row(laid_out, c.pool, [&](int row) {
        for (int i = 0; i < 9; ++i) {
          const int64_t y = (first + row) / across * stride + i / 3 - 1,
                        x = (first + row) % across * stride + i % 3 - 1;
          float* to = laid_out[row] + i * from.width;
          if (y < 0 || y >= grid.lines || x < 0 || x >= grid.columns) {
            std::fill_n(to, from.width, 0.f);
          } else {
            std::copy_n(from[y * grid.columns + x], from.width, to);
          }
        }
      });
      const Rows part{rows[first], laid_out.count, rows.width, rows.stride};
      c.kernels.linear(
          {laid_out, part, {}, weight, bias, nullptr, Activation::none, false, nullptr}, c.pool);
    }
  };
}

}  // namespace rbln
