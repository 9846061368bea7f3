// A graph bound to memory: a list of ops that run in order over one arena.
//
// This is the boundary that an artifact's contents cross. Whatever the operands say, adding an op
// or running it either works within the memory that it was given or throws std::invalid_argument.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "kernels.h"

namespace rbln {

using Bytes = std::span<uint8_t>;

void require(bool holds, const char* what);

// No size, count or position may pass this, so products of two cannot overflow.
constexpr int64_t kMaxSize = 1 << 24;

// A matrix of four-byte elements in the arena. `extent` says which of a step's row counts it
// follows; kFixed means that it always has all its rows.
struct Value {
  static constexpr int kFixed = -1;
  int64_t offset, rows, width, stride;
  int extent;
};

using Operand = std::variant<Value, Bytes, double, std::string>;
using Operands = std::map<std::string, Operand>;

// A small number that stands for a weight's name, so that no step has to look a name up. Call it
// with the GIL held.
size_t weight_number(const std::string& name);

// An adapter's updates, by the number of the weight that each belongs to.
struct Adapter {
  struct Update {
    LowRank low_rank;
    Format format;
    int depth, panels;
  };
  void add(const std::string& weight, const std::string& format, int depth, Bytes down, Bytes up,
           Bytes scales, Bytes bands);
  std::vector<std::optional<Update>> updates;
};

// What changes from step to step, besides the inputs in the arena.
struct Step {
  std::vector<int> extents;
  std::vector<int32_t> sequences;  // one for each row
  // For each extent, each row's adapter or null; empty if no row has one. Values of a fixed size
  // take the first of them all.
  std::vector<std::vector<const Adapter*>> adapters;
  // For each block pool, for each sequence.
  std::vector<std::vector<std::span<const int32_t>>> block_tables;
};

struct Context {
  const Kernels& kernels;
  Pool& pool;
  const Step& step;
};

using Op = std::function<void(const Context&)>;

// Checks an op's operands against each other and against the memory behind them (ops.h).
Op bind_op(const std::string& kind, const Operands& operands, Bytes arena);
Format parse_format(const std::string& name);

class Program {
 public:
  explicit Program(Bytes arena) : arena_(arena) {}
  void add(const std::string& kind, const Operands& operands);
  size_t size() const { return ops_.size(); }
  // Runs from op `first` until the end, or until `seconds` have passed. Returns the next op.
  size_t run(const Context& context, size_t first, double seconds) const;

 private:
  Bytes arena_;
  std::vector<Op> ops_;
};

}  // namespace rbln
