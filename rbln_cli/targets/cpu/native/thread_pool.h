// The threads that run kernels, and their scratch memory.
//
// A job is a parallel for over tasks. Each thread is dealt a run of consecutive tasks, the same run
// in every step, so it keeps to its own weights and rows. When it has done those, it steals what
// others have not begun. The caller works too, and so a descheduled worker delays no job that it
// has not joined. No cache line is written by all the threads. Workers spin between jobs, each on a
// line of its own, and sleep once none has come for a while.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace rbln {

// Uninitialised memory that grows on demand, aligned to a cache line.
class Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;
  ~Scratch();
  // Earlier contents and pointers are lost when it grows.
  void* reserve(size_t bytes);

 private:
  void* data_ = nullptr;
  size_t size_ = 0;
};

class ThreadPool {
 public:
  static constexpr size_t kLocalBytes = 2 << 20;

  // If there are `cpus`, worker i is pinned to cpus[i]. The caller, thread 0, is never pinned.
  explicit ThreadPool(int threads, const std::vector<int>& cpus = {});
  ~ThreadPool();

  int threads() const { return num_threads_; }

  // Calls body(task, local) for each task in [0, count) and returns when all are done. `local` is
  // kLocalBytes of memory that no other thread uses. The body must not throw.
  template <class Body>
  void run(int count, const Body& body) {
    dispatch(count, &body, [](const void* closure, int task, void* local) {
      (*static_cast<const Body*>(closure))(task, local);
    });
  }

  Scratch inputs;    // an op's input, rearranged for its kernel
  Scratch partials;  // results that one phase of an op hands to the next
  Scratch split;     // results of tasks that share one sum
  Scratch gathered;  // rows that an op gathers for the kernels that it calls
  size_t l2_bytes;   // the size of one core's L2 cache

  // While this is set, the caller runs every task itself, and appends each job's seconds by task.
  // Work is still divided for all the threads, so a larger machine's schedule can be replayed.
  std::vector<std::vector<double>>* task_seconds = nullptr;

 private:
  using Call = void (*)(const void*, int, void*);

  // Lines are paired, because Intel's prefetchers fetch a line's neighbour too.
  struct Thread {
    alignas(128) std::atomic<int> unclaimed{0};     // of the tasks that were dealt to it
    alignas(128) std::atomic<int64_t> finished{0};  // by it, of anyone's tasks, since the start
    alignas(128) std::atomic<bool> asleep{false};
    std::mutex mutex;
    std::condition_variable woken;
    Scratch local;
  };

  void dispatch(int count, const void* closure, Call call);
  void run_alone(int count, const void* closure, Call call);
  void run_tasks(int thread);
  void worker_loop(int thread);
  void stop();
  template <class Ready>
  static void wait(Thread& self, const Ready& ready, int spin_us);
  static void wake(Thread& sleeper);

  const int num_threads_;
  std::vector<Thread> threads_;
  std::vector<std::thread> workers_;
  std::atomic<bool> stopping_{false};

  // The job's fields need no lock: a thread reads them only after it has claimed a task, and the
  // job cannot end until that task is done.
  alignas(128) const void* closure_ = nullptr;
  Call call_ = nullptr;
  int count_ = 0;
  int64_t dealt_ = 0;  // tasks, since the start
};

}  // namespace rbln
