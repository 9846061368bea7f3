// The Python bindings, typed in _native.pyi. Each object keeps alive the arrays it points into.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <chrono>
#include <memory>
#include <numeric>

#include "interrupt.h"
#include "isa.h"
#include "program.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace rbln {
namespace {

using Array = nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>;
using BlockTable = nb::ndarray<const int32_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

struct KeepAlive {
  std::vector<Array> arrays;
  Bytes keep(const Array& array) {
    arrays.push_back(array);
    return {static_cast<uint8_t*>(const_cast<void*>(array.data())), array.nbytes()};
  }
};

struct PyProgram {
  KeepAlive keep_alive;
  Program program;
  explicit PyProgram(const Array& arena) : program(keep_alive.keep(arena)) {}

  void add(const std::string& kind, const nb::dict& py_operands) {
    Operands operands;
    for (const auto [key, item] : py_operands) {
      Operand& operand = operands[nb::cast<std::string>(key)];
      if (nb::isinstance<Value>(item)) {
        operand = nb::cast<Value>(item);
      } else if (nb::isinstance<nb::str>(item)) {
        operand = nb::cast<std::string>(item);
      } else if (PyLong_Check(item.ptr()) || PyFloat_Check(item.ptr())) {
        operand = nb::cast<double>(item);
      } else {
        operand = keep_alive.keep(nb::cast<Array>(item, false));
      }
    }
    program.add(kind, operands);
  }
};

struct PyAdapter {
  KeepAlive keep_alive;
  Adapter adapter;
};

struct PyStep {
  Step step;
  std::vector<std::vector<BlockTable>> tables;
  nb::list adapters;

  PyStep(std::vector<int> extents, std::vector<int32_t> sequences,
         std::vector<std::vector<BlockTable>> block_tables, const nb::list& row_adapters,
         std::vector<uint8_t> top_k)
      : step{std::move(extents), std::move(sequences), {}, {}, std::move(top_k)},
        tables(std::move(block_tables)) {
    for (const std::vector<BlockTable>& pool : tables) {
      auto& spans = step.block_tables.emplace_back();
      for (const BlockTable& table : pool) spans.emplace_back(table.data(), table.size());
    }
    for (const nb::handle rows : row_adapters) {
      auto& pointers = step.adapters.emplace_back();
      for (const nb::handle item : rows) {
        adapters.append(item);
        pointers.push_back(item.is_none() ? nullptr : &nb::cast<PyAdapter&>(item).adapter);
      }
    }
  }
};

const Kernels& find_kernels(const std::string& isa) {
  for (const Isa& candidate : supported_isas()) {
    if (candidate.name == isa) return *candidate.kernels;
  }
  throw std::invalid_argument("this processor lacks that instruction set");
}

struct Threads {
  ThreadPool pool;
  std::mutex mutex;
  const pid_t process = getpid();
  Threads(int count, const std::vector<int>& cpus) : pool(count, cpus) {}
};

// One instruction set's kernels, and the threads that run them.
//
// The child of a fork has none of the parent's threads, and its copies of their locks may stay held
// forever. So the child never touches or destroys that pool, and starts a new one if it runs.
// That one is not pinned, or all the children would crowd the same cores.
struct Machine {
  std::unique_ptr<Threads> threads;
  const int count;
  const Kernels* const kernels;

  Machine(const std::string& isa, int num_threads, const std::vector<int>& cpus)
      : count(std::max(1, num_threads)), kernels(&find_kernels(isa)) {
    threads = std::make_unique<Threads>(count, cpus);
  }

  ~Machine() { forget_inherited_threads(); }

  void forget_inherited_threads() {
    if (threads && threads->process != getpid()) static_cast<void>(threads.release());
  }

  // Called with the GIL held.
  Threads& ensure_threads() {
    forget_inherited_threads();
    if (!threads) threads = std::make_unique<Threads>(count, std::vector<int>());
    return *threads;
  }

  size_t run(const PyProgram& program, const PyStep& step, size_t first, double seconds) {
    Threads& current = ensure_threads();
    nb::gil_scoped_release released;
    std::lock_guard lock(current.mutex);
    return program.program.run({*kernels, current.pool, step.step}, first, seconds);
  }

  // Runs one op on this thread alone, divided as for all of them. Gives each job's seconds by task,
  // and then the rest of the op's time as a job of one task.
  std::vector<std::vector<double>> time_tasks(const PyProgram& program, const PyStep& step,
                                              size_t op) {
    Threads& current = ensure_threads();
    std::lock_guard lock(current.mutex);
    std::vector<std::vector<double>> seconds;
    current.pool.task_seconds = &seconds;
    const auto stop = [](ThreadPool* pool) { pool->task_seconds = nullptr; };
    const std::unique_ptr<ThreadPool, decltype(stop)> timing(&current.pool);
    const auto started = std::chrono::steady_clock::now();
    program.program.run({*kernels, current.pool, step.step}, op, 0);
    double rest = std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
    for (const std::vector<double>& job : seconds) rest -= std::reduce(job.begin(), job.end());
    seconds.push_back({rest});
    return seconds;
  }

  void read_through(const Array& memory) {
    Threads& current = ensure_threads();
    nb::gil_scoped_release released;
    std::lock_guard lock(current.mutex);
    kernels->read_through(static_cast<const uint8_t*>(memory.data()), memory.nbytes(),
                          current.pool);
  }
};

}  // namespace
}  // namespace rbln

NB_MODULE(_native, m) {
  using namespace rbln;
  nb::set_leak_warnings(false);  // a model that is still open at exit is not a leak

  m.def("supported_isas", [] {
    std::vector<std::string> names;
    for (const Isa& isa : supported_isas()) names.push_back(isa.name);
    return names;
  });

  m.def("probe_kernels", [](const std::string& isa) { return probe_kernels(find_kernels(isa)); });

  m.def("exit_after_interrupt", &exit_after_interrupt);

  nb::class_<Value>(m, "Value").def(nb::init<int64_t, int64_t, int64_t, int64_t, int>());

  nb::class_<PyProgram>(m, "Program")
      .def(nb::init<const Array&>(), "arena"_a.noconvert())
      .def("add", &PyProgram::add)
      .def("__len__", [](const PyProgram& self) { return self.program.size(); });

  nb::class_<PyAdapter>(m, "Adapter")
      .def(nb::init<>())
      .def("add",
           [](PyAdapter& self, const std::string& weight, const std::string& format, int depth,
              const Array& down, const Array& up, const Array& scales, const Array& rank_ranges) {
             KeepAlive& keep_alive = self.keep_alive;
             self.adapter.add(weight, format, depth, keep_alive.keep(down), keep_alive.keep(up),
                              keep_alive.keep(scales), keep_alive.keep(rank_ranges));
           });

  nb::class_<PyStep>(m, "Step").def(
      nb::init<std::vector<int>, std::vector<int32_t>, std::vector<std::vector<BlockTable>>,
               const nb::list&, std::vector<uint8_t>>(),
      "extents"_a, "sequences"_a, "block_tables"_a, "adapters"_a,
      "top_k"_a = std::vector<uint8_t>());

  nb::class_<Machine>(m, "Machine")
      .def(nb::init<const std::string&, int, const std::vector<int>&>(), "isa"_a, "threads"_a,
           "cpus"_a = std::vector<int>())
      .def("time_tasks", &Machine::time_tasks)
      .def("run", &Machine::run)
      .def("read_through", &Machine::read_through);
}
