#include "program.h"

#include <chrono>
#include <stdexcept>

namespace rbln {

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

Format parse_format(const std::string& name) {
  static const std::map<std::string, Format> formats = {
      {"float32", Format::float32}, {"float16", Format::float16}, {"bfloat16", Format::bfloat16},
      {"int8", Format::int8},       {"int4", Format::int4},       {"fp8", Format::fp8},
      {"int6", Format::int6},       {"int5", Format::int5},       {"int2", Format::int2}};
  require(formats.contains(name), "unknown number format");
  return formats.at(name);
}

size_t weight_id(const std::string& name) {
  static std::map<std::string, size_t> ids;
  return ids.try_emplace(name, ids.size()).first->second;
}

void Adapter::add(const std::string& weight, const std::string& format_name, int depth, Bytes down,
                  Bytes up, Bytes scales, Bytes rank_ranges) {
  require(depth > 0 && depth <= kMaxSize, "an adapter's depth is out of range");
  const Format format = parse_format(format_name);
  const size_t bytes = panel_bytes(format, ceil_div(depth, kGroup), kHalfPanel);
  const int64_t rank = down.size() / bytes * kHalfPanel;
  const int64_t up_count = up.size() / (format == Format::int8 ? 1 : sizeof(float));
  const std::span ranges(reinterpret_cast<const Lora::RankRange*>(rank_ranges.data()),
                         rank_ranges.size() / sizeof(Lora::RankRange));
  require(rank > 0 && rank <= kMaxSize, "an adapter's rank is out of range");
  require(scales.size() == ranges.size() * kHalfPanel * sizeof(float), "an adapter lacks scales");
  for (const auto [first, count, offset] : ranges) {
    require(first >= 0 && first % kHalfPanel == 0 && count >= 0 && count <= rank - first &&
                offset >= 0 && offset + int64_t{count} * kHalfPanel <= up_count,
            "an adapter's band is out of range");
  }
  const Lora lora{down.data(), int(rank), up.data(), reinterpret_cast<const float*>(scales.data()),
                  ranges.data()};
  const size_t id = weight_id(weight);
  if (id >= updates.size()) updates.resize(id + 1);
  updates[id] = {lora, format, depth, int(ranges.size() / 2)};
}

void Program::add(const std::string& kind, const Operands& operands) {
  ops_.push_back(bind_op(kind, operands, arena_));
}

size_t Program::run(const Context& context, size_t first, double seconds) const {
  using Clock = std::chrono::steady_clock;
  const auto deadline = Clock::now() + std::chrono::duration<double>(seconds);
  while (first < ops_.size()) {
    ops_[first++](context);
    if (Clock::now() >= deadline) break;
  }
  return first;
}

}  // namespace rbln
