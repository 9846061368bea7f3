// Typed, bounds-checked access to one op's operands, for the binders in ops.h.
#pragma once

#include <cmath>
#include <stdexcept>

#include "program.h"

namespace rbln {

// A value that is known to lie inside the arena. An absent optional operand has no data.
struct ArenaValue {
  uint8_t* data = nullptr;
  int rows = 0, width = 0, extent = Value::kFixed;
  size_t stride = 0;

  bool same_rows(const ArenaValue& other) const {
    return rows == other.rows && extent == other.extent;
  }
  bool same_shape(const ArenaValue& other) const {
    return same_rows(other) && width == other.width;
  }
  const uint8_t* end() const { return data + 4 * ((rows - 1) * stride + width); }

  // The rows that this step uses.
  Rows view(const Step& step) const {
    int count = rows;
    if (extent != Value::kFixed) {
      require(size_t(extent) < step.extents.size(), "a value follows an unknown row count");
      count = step.extents[extent];
      require(count >= 0 && count <= rows, "the step has more rows than the graph");
    }
    return {reinterpret_cast<float*>(data), count, width, stride};
  }
  int32_t integer(size_t row, size_t column = 0) const {
    return reinterpret_cast<const int32_t*>(data)[row * stride + column];
  }
};

class OperandReader {
 public:
  OperandReader(const Operands& operands, Bytes arena)
      : operands_(operands), arena_(arena), out(place("out")) {}

  bool has(const char* name) const { return operands_.contains(name); }

  ArenaValue input(const char* name) const {
    const ArenaValue value = place(name);
    check(value.end() <= out.data || out.end() <= value.data, name, "overlaps the output");
    return value;
  }

  // An input with a row for each row of the output.
  ArenaValue rowwise(const char* name) const {
    const ArenaValue value = input(name);
    check(value.same_rows(out), name, "has other rows than the output");
    return value;
  }

  ArenaValue like_output(const char* name) const {
    const ArenaValue value = input(name);
    check(value.same_shape(out), name, "has another shape than the output");
    return value;
  }

  // An input whose row count, like the output's, is the same in every step.
  ArenaValue fixed(const char* name) const {
    const ArenaValue value = input(name);
    check(value.extent == Value::kFixed && out.extent == Value::kFixed, name, "must not vary");
    return value;
  }

  ArenaValue optional(const char* name) const {
    return has(name) ? like_output(name) : ArenaValue{};
  }

  template <class T>
  std::span<T> tensor(const char* name) const {
    const Bytes bytes = get<Bytes>(name);
    check(reinterpret_cast<uintptr_t>(bytes.data()) % 4 == 0, name, "is misaligned");
    check(!bytes.empty() && bytes.size() % sizeof(T) == 0, name, "has the wrong size");
    return {reinterpret_cast<T*>(bytes.data()), bytes.size() / sizeof(T)};
  }

  template <class T>
  T* tensor(const char* name, size_t count) const {
    const std::span<T> elements = tensor<T>(name);
    check(elements.size() == count, name, "has the wrong size");
    return elements.data();
  }

  float number(const char* name) const {
    check(std::fabs(get<double>(name)) < 1e30, name, "is out of range");
    return get<double>(name);
  }

  int size(const char* name, int min_value = 1) const {
    const double value = get<double>(name);
    check(value >= min_value && value <= kMaxSize && value == std::floor(value), name,
          "is out of range");
    return value;
  }

  bool flag(const char* name) const { return has(name) && size(name, 0); }

  const std::string& text(const char* name) const { return get<std::string>(name); }

 private:
  static void check(bool condition, const char* name, const char* error) {
    if (!condition) throw std::invalid_argument("'" + std::string(name) + "' " + error);
  }

  template <class T>
  const T& get(const char* name) const {
    check(has(name), name, "is missing");
    const T* operand = std::get_if<T>(&operands_.at(name));
    check(operand, name, "is of the wrong kind");
    return *operand;
  }

  ArenaValue place(const char* name) const {
    const Value& v = get<Value>(name);
    const int64_t bytes = arena_.size();
    check(v.rows > 0 && v.rows <= kMaxSize && v.width > 0 && v.width <= v.stride &&
              v.stride <= kMaxSize && v.extent >= Value::kFixed,
          name, "has an impossible shape");
    check(v.offset >= 0 && v.offset % 4 == 0 && v.offset <= bytes &&
              4 * ((v.rows - 1) * v.stride + v.width) <= bytes - v.offset,
          name, "lies outside the arena");
    return {arena_.data() + v.offset, int(v.rows), int(v.width), v.extent, size_t(v.stride)};
  }

  const Operands& operands_;
  const Bytes arena_;

 public:
  const ArenaValue out;
};

}  // namespace rbln
