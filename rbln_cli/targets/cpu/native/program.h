// A graph bound to memory: a list of ops that run in order over one arena.
//
// An artifact is untrusted, and is checked here. Whatever the operands say, adding or running an op
// either stays within the memory that it was given or throws std::invalid_argument.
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

void require(bool condition, const char* message);

// No size, count or position may exceed this, so products of two cannot overflow.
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

// Interns a weight's name as a small integer, so that no step looks a name up. Needs the GIL held.
size_t weight_id(const std::string& name);

// A LoRA adapter's updates, indexed by weight_id.
struct Adapter {
  struct Update {
    Lora lora;
    Format format;
    int depth, panels;
  };
  void add(const std::string& weight, const std::string& format, int depth, Bytes down, Bytes up,
           Bytes scales, Bytes rank_ranges);
  std::vector<std::optional<Update>> updates;
};

// What changes from step to step, besides the inputs in the arena.
struct Step {
  std::vector<int> extents;        // the row counts, in the order of graph.EXTENTS
  std::vector<int32_t> sequences;  // each row's sequence
  // For each extent, each row's adapter or null; empty if no row has one. An op with a fixed
  // row count takes adapters[0][0].
  std::vector<std::vector<const Adapter*>> adapters;
  // Indexed by block pool, and then by sequence.
  std::vector<std::vector<std::span<const int32_t>>> block_tables;
  // For each row of logits, how many of the highest must be exact. 0, or no list, means all.
  std::vector<uint8_t> top_k;
};

struct Context {
  const Kernels& kernels;
  ThreadPool& pool;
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
