// Small fixed problems for the kernels, by which targets/cpu/isa.py checks an instruction set
// against the plain one at load. Between them they use each instruction that only some sets have.
#include "isa.h"

namespace rbln {
namespace {

constexpr int kRows = 13;  // whole tiles and a lone row
constexpr int kHeadDim = kPanel;

uint32_t next_random(uint32_t& state) { return (state = state * 1664525 + 1013904223) >> 16; }

// One panel of one group, within the limits that artifact/packing.py keeps.
std::vector<uint16_t> random_panel(Format format, uint32_t& state) {
  std::vector<uint16_t> panel(panel_bytes(format, 1, kPanel) / 2);
  for (size_t i = 0; i < panel.size(); ++i) {
    const uint16_t bits = next_random(state);
    const bool is_float = !is_quantized(format) || 2 * i < scale_bytes(format, 1, kPanel);
    if (is_float) {
      panel[i] = 0x3c00 | (bits & 0x807f);  // an ordinary number in any float format
    } else {
      panel[i] = format == Format::int8 ? (bits & 0x7f7f) + 0x4040 : bits;
    }
  }
  return panel;
}

}  // namespace

std::vector<Probe> probe_kernels(const Kernels& kernels) {
  ThreadPool pool(1);
  uint32_t state = 0;
  std::vector<float> inputs(kRows * 3 * kHeadDim);
  for (float& x : inputs) x = next_random(state) / 32768.f - 1;
  const auto columns = [&](int first, int width) {
    return Rows{inputs.data() + first, kRows, width, 3 * kHeadDim};
  };
  std::vector<Probe> probes;
  const auto output_of = [&](const char* name) {
    probes.emplace_back(name, std::vector<float>(kRows * kPanel));
    return Rows{probes.back().second.data(), kRows, kPanel, kPanel};
  };

  const std::pair<const char*, Format> formats[] = {{"int8", Format::int8},
                                                    {"int5", Format::int5},
                                                    {"int4", Format::int4},
                                                    {"bfloat16", Format::bfloat16},
                                                    {"float16", Format::float16}};
  for (const auto& [name, format] : formats) {
    const std::vector<uint16_t> panel = random_panel(format, state);
    const Matrix weight{reinterpret_cast<const uint8_t*>(panel.data()), format, kPanel};
    kernels.linear({columns(0, kGroup),
                    output_of(name),
                    {},
                    weight,
                    nullptr,
                    nullptr,
                    Activation::none,
                    false},
                   pool);
  }

  Attention op{};
  op.q = columns(0, kHeadDim), op.k = columns(kHeadDim, kHeadDim);
  op.v = columns(2 * kHeadDim, kHeadDim), op.out = output_of("int16");
  op.head_dim = kHeadDim, op.scale = 1;
  kernels.int16_attention(op, pool);
  return probes;
}

}  // namespace rbln
