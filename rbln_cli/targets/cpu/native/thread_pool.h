// The threads that run kernels, and their scratch memory.
//
// A job is a parallel for over tasks, which threads claim one at a time. The caller works too, and
// waits only for tasks that were claimed, so a descheduled worker delays no job that it has not
// joined. Workers spin between jobs, and sleep once none has come for a while.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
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

  explicit ThreadPool(int threads);
  ~ThreadPool();

  int threads() const { return static_cast<int>(locals_.size()); }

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
  Scratch gathered;  // rows that an op gathers for the kernels that it calls
  size_t l2_bytes;   // the size of one core's L2 cache

 private:
  using Call = void (*)(const void*, int, void*);

  void dispatch(int count, const void* closure, Call call);
  void run_tasks(int thread);
  void worker_loop(int thread);
  void stop();
  template <class Ready>
  void wait(const Ready& ready, int spin_us);
  void wake();

  // The job's fields need no lock: a thread reads them only after it has claimed a task, and the
  // job cannot end until that task is done.
  alignas(64) std::atomic<int> unclaimed_{0};
  const void* closure_ = nullptr;
  Call call_ = nullptr;
  int count_ = 0;

  alignas(64) std::atomic<int> unfinished_{0};
  alignas(64) std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Scratch> locals_;
  std::vector<std::thread> workers_;
};

}  // namespace rbln
