// out = sum over groups of dot(x_int8, w) * x_scale * w_scale, for one panel of integer weights. A
// panel is bfloat16 scales [group][column], then each group's codes, which artifact/packing.py
// describes. Sums are exact integers within a group, and float32 across groups.
//
// One row is bound by memory bandwidth, and more than a few rows by the vector units.
#pragma once

#include "quantize.h"
#include "tile.h"

namespace rbln {
namespace {

// R rows by C vectors of integer sums. Row r starts from start(r).
template <int R, int C>
struct IntTile {
  I sums[R][C];

  template <class Start>
  RBLN_INLINE explicit IntTile(const Start& start) {
    RBLN_UNROLL for (int r = 0; r < R; ++r) {
      RBLN_UNROLL for (int c = 0; c < C; ++c) sums[r][c] = splat(start(r));
    }
  }

  // `x` points at four inputs of the first row.
  RBLN_INLINE void add(const Quads (&weights)[C], const int8_t* x) {
    RBLN_UNROLL for (int r = 0; r < R; ++r) {
      const I inputs = splat(read<int32_t>(x + r * kGroup));
      RBLN_UNROLL for (int c = 0; c < C; ++c) sums[r][c] = dot4(sums[r][c], weights[c], inputs);
    }
  }
};

// Where some of the bits of inputs k to k + 3 of a group lie: in which step of four bytes for each
// column, and from which bit of each byte. artifact/packing.py gives the layout.
struct Field {
  int step, shift, bits;
};

// The whole code for 2, 4 or 8 bits, and its low four bits for 5 or 6.
constexpr Field low_field(int bits, int k) {
  if (bits != 5 && bits != 6) return {k * bits / 32, k / 4 * bits % 8, bits};
  return {k / 8 + k * (bits - 4) / 32 + 1, k % 8, 4};
}

// The other one or two, of five or six.
constexpr Field high_field(int bits, int k) {
  const int span = 32 / (bits - 4);
  return {k / span * (1 + span / 8), k % span / 4 * (bits - 4), bits - 4};
}

// The codes of inputs k to k + 3 of a group, a byte each, for a vector of columns.
template <int Bits, int Width>
RBLN_INLINE I load_codes(const uint8_t* group, int k) {
  const auto load_field = [&](Field field, int to) {
    const I bytes = read<I>(group + field.step * 4 * Width);
    return (field.shift >= to ? bytes >> (field.shift - to) : bytes << (to - field.shift)) &
           (((1 << field.bits) - 1) << to) * 0x01010101;
  };
  if constexpr (Bits > 4)
    return load_field(low_field(Bits, k), 0) | load_field(high_field(Bits, k), 4);
  return load_field(low_field(Bits, k), 0);
}

template <Format kFormat>
struct IntegerPanels {
  using Inputs = QuantizedInputs;
  using AdapterPanels = IntegerPanels<Format::int8>;
  using Up = int8_t;
  static constexpr Format kStored = kFormat;
  static constexpr int kRows = kInt8Rows;
  static constexpr int kBits = element_bits(kFormat), kZeroPoint = 1 << (kBits - 1);
  static constexpr int kStepsPerGroup = 2 * kBits;  // of four bytes for each column
  // Whether many rows are faster over a copy of the panel that has been widened to int8.
  static constexpr bool kWidens = kBits < 8 && !(kSumsAre16Bit && sums_whole_groups(kBits));

  static constexpr int passes(int rows, int width) {
    return width / kLanes / tile_vectors(rows, kInt8Sums, width);
  }

  static void pack(Inputs* tile, int row, const float* x, const float* factors, int width) {
    Inputs::quantize_row<kBits>(tile, row, x, factors, width);
  }

  // Writes out[r][0..Streams * Width) for R rows of the tile, from panels `gap` bytes apart.
  template <int R, int Width, int Streams = 1>
  [[gnu::noinline]] static void multiply(const Inputs* inputs, int first, int groups,
                                         const uint8_t* panel, size_t gap,
                                         Prefetcher& caller_prefetcher, float* out, int stride) {
    using P = PanelPass<R, kInt8Sums, Width, Streams>;
    constexpr int C = P::kCount;
    Prefetcher prefetcher = caller_prefetcher;
    for (int column = 0; column < Width; column += P::kVectors * kLanes) {
      Tile<R, C> tile;
      const uint8_t* scales = panel + 2 * column;
      const uint8_t* w = panel + scale_bytes(kFormat, groups, Width) + 4 * column;
      for (int g = 0; g < groups; ++g, scales += 2 * Width, w += kStepsPerGroup * 4 * Width) {
        const IntTile<R, C> dots = group_dots<R, P, Width>(inputs[g], first, w, gap, prefetcher);
        RBLN_UNROLL for (int c = 0; c < C; ++c) {
          const V scale = load(reinterpret_cast<const Bf16*>(P::at(scales, gap, c, 2)));
          RBLN_UNROLL for (int r = 0; r < R; ++r) {
            const V scaled = scale_dot(dots.sums[r][c], scale);
            tile.sums[r][c] = fma(scaled, splat(inputs[g].scale[first + r]), tile.sums[r][c]);
          }
        }
        if constexpr ((kSumsAre16Bit || kLanes == 8) && R * C > 4) spill(tile);
      }
      tile.write(out + column, stride);
    }
    caller_prefetcher = prefetcher;
  }

  // `multiply` for one row, in two steps, so that threads can share a panel and give the same bits.
  // This one writes terms[g][0..kPanel) for the groups from `first` to `end`.
  static void write_terms(const Inputs* inputs, int groups, const uint8_t* panel, int first,
                          int end, float* terms) {
    using P = PanelPass<1, kPanel / kLanes, kPanel, 1>;
    constexpr size_t kGroupBytes = kStepsPerGroup * 4 * kPanel;
    const uint8_t* w = panel + scale_bytes(kFormat, groups, kPanel) + first * kGroupBytes;
    Prefetcher prefetcher{reinterpret_cast<uintptr_t>(w) + kPrefetchDistance, 4 * kPanel};
    for (int g = first; g < end; ++g, w += kGroupBytes) {
      const auto dots = group_dots<1, P, kPanel>(inputs[g], 0, w, 0, prefetcher);
      RBLN_UNROLL for (int c = 0; c < P::kCount; ++c) {
        const int at = g * kPanel + c * kLanes;
        const V scale = load(reinterpret_cast<const Bf16*>(panel) + at);
        store(terms + at, scale_dot(dots.sums[0][c], scale));
      }
    }
  }

  static void add_terms(const Inputs* inputs, int groups, const float* terms, float* out) {
    for (int column = 0; column < kPanel; column += kLanes) {
      V sum = {};
      for (int g = 0; g < groups; ++g) {
        sum = fma(load(terms + g * kPanel + column), splat(inputs[g].scale[0]), sum);
      }
      store(out + column, sum);
    }
  }

  // Writes the same weights as an int8 panel.
  [[gnu::noinline]] static void widen(const uint8_t* panel, int groups, uint8_t* out) {
    const size_t head = scale_bytes(kFormat, groups, kPanel);
    std::memcpy(out, panel, head);
    panel += head, out += head;
    for (int g = 0; g < groups; ++g, panel += kStepsPerGroup * 4 * kPanel, out += kGroup * kPanel) {
      for (int column = 0; column < kPanel; column += kLanes) {
        RBLN_UNROLL for (int k = 0; k < kGroup; k += 4) {
          const I codes = load_codes<kBits, kPanel>(panel + 4 * column, k);
          write(out + k * kPanel + 4 * column, U(codes) + (128 - kZeroPoint) * 0x01010101);
        }
      }
    }
  }

  static void unpack(const uint8_t* panel, int groups, int group, int column, float* out) {
    const float scale = to_float(reinterpret_cast<const Bf16*>(panel)[group * kPanel + column]);
    const uint8_t* w = panel + scale_bytes(kFormat, groups, kPanel) +
                       size_t{kStepsPerGroup} * 4 * kPanel * group + 4 * column;
    RBLN_UNROLL for (int k = 0; k < kGroup; ++k) {
      const auto read_field = [&](Field field) {
        return w[field.step * 4 * kPanel + k % 4] >> field.shift & ((1 << field.bits) - 1);
      };
      int code = read_field(low_field(kBits, k & ~3));
      if constexpr (kBits == 5 || kBits == 6) code |= read_field(high_field(kBits, k & ~3)) << 4;
      out[k] = scale * (code - kZeroPoint);
    }
    V rotated[kGroupVectors];
    std::memcpy(rotated, out, sizeof rotated);
    hadamard(rotated);
    std::memcpy(out, rotated, sizeof rotated);
  }

 private:
  template <int R, class P, int Width, int C = P::kCount>
  RBLN_INLINE static IntTile<R, C> group_dots(const Inputs& in, int first, const uint8_t* w,
                                              size_t gap, Prefetcher& prefetcher) {
    constexpr int kPrefetchBytes = 4 * P::kPrefetched;
    constexpr int kSummed = kBits < 8 && sums_whole_groups(kBits) ? kGroup : kPart;
    constexpr bool kCorrectsTotal = kBits < 8 && kSummed < kGroup;
    IntTile<R, C> total(
        [&](int r) { return kCorrectsTotal ? in.narrow_correction[first + r] : 0; });
    RBLN_UNROLL for (int part = 0; part < kGroup / kSummed; ++part) {
      IntTile<R, C> dots([&](int r) {
        if constexpr (kBits == 8) return in.correction[first + r][part];
        return kCorrectsTotal ? 0 : in.narrow_correction[first + r];
      });
      RBLN_UNROLL for (int k = part * kSummed; k < (part + 1) * kSummed; k += 4) {
        Quads quads[C];
        RBLN_UNROLL for (int c = 0; c < C; ++c) {
          if constexpr (kBits == 8) {
            quads[c] = load_quads(P::at(w + k * Width, gap, c, 4));
          } else {
            quads[c] = Quads(load_codes<kBits, Width>(P::at(w, gap, c, 4), k));
          }
        }
        if (k * kBits % 32 < 4 * kBits) {  // once for each step that is stored
          prefetcher.advance<kPrefetchBytes>();
          P::prefetch_streams(w + k * kBits / 32 * 4 * Width, gap);
        }
        dots.add(quads, &in.x[first][k]);
      }
      RBLN_UNROLL for (int i = 0; i < R * C; ++i) {
        total.sums[i / C][i % C] += widen_sum(dots.sums[i / C][i % C]);
      }
      if (R * C > 4 && part < kGroup / kSummed - 1) spill(total);
    }
    return total;
  }

  RBLN_INLINE static V scale_dot(I dot, V scale) {
    if constexpr (kSumsAre16Bit) return __builtin_convertvector(dot, V) * scale;
    // `dot` is the float kRoundMagic + sum (see quantize.h). kRoundMagic times a bfloat16 is exact,
    // so the FMA rounds only once.
    if constexpr (kFusedMultiplyAdd) return fma(V(dot), scale, scale * -kRoundMagic);
    return (V(dot) - kRoundMagic) * scale;
  }

  // Spills sums that are rarely updated, to leave the registers to those of the inner loop.
  template <class Sums>
  RBLN_INLINE static void spill(Sums& sums) {
    asm("" : "+m"(sums));
  }
};

}  // namespace
}  // namespace rbln
