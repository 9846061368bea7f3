#include "thread_pool.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <new>
#include <utility>

namespace rbln {
namespace {

using Clock = std::chrono::steady_clock;

// Longer than Python takes between two decode steps, so that workers stay awake through a reply.
constexpr int kWorkerSpinUs = 2000;
// A caller that waits this long is probably waiting for a descheduled worker. Sleeping frees the
// caller's core for that worker.
constexpr int kCallerSpinUs = 300;

void cpu_relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

size_t level2_cache_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  if (long bytes = sysconf(_SC_LEVEL2_CACHE_SIZE); bytes > 0) return bytes;
#endif
  return 512 << 10;
}

// A failure is ignored: pinning only saves the caches that a move to another core would lose.
void pin_this_thread([[maybe_unused]] int cpu) {
#ifdef __linux__
  cpu_set_t set;
  CPU_ZERO(&set);
  CPU_SET(cpu, &set);
  sched_setaffinity(0, sizeof set, &set);
#endif
}

// Where a thread's run of tasks starts. With fewer tasks than threads, the first threads get them.
int first_task(int thread, int threads, int count) {
  return thread * (count / threads) + std::min(thread, count % threads);
}

}  // namespace

Scratch::~Scratch() { std::free(data_); }

void* Scratch::reserve(size_t bytes) {
  if (bytes > size_) {
    void* grown = std::aligned_alloc(64, (bytes + 63) / 64 * 64);
    if (!grown) throw std::bad_alloc();
    std::free(data_);
    data_ = grown;
    size_ = bytes;
  }
  return data_;
}

ThreadPool::ThreadPool(int threads, const std::vector<int>& cpus)
    : l2_bytes(level2_cache_bytes()), num_threads_(threads), threads_(threads) {
  for (Thread& thread : threads_) thread.local.reserve(kLocalBytes);
  try {
    for (size_t i = 1; i < threads_.size(); ++i) {
      workers_.emplace_back([this, i, cpu = i < cpus.size() ? cpus[i] : -1] {
        if (cpu >= 0) pin_this_thread(cpu);
        worker_loop(i);
      });
    }
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  for (Thread& thread : threads_) wake(thread);
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::dispatch(int count, const void* closure, Call call) {
  if (count <= 1 || workers_.empty() || task_seconds) return run_alone(count, closure, call);
  closure_ = closure;
  call_ = call;
  count_ = count;
  dealt_ += count;
  // These stores are not fenced, so that they overlap. A worker that is just falling asleep may
  // miss its tasks, and others then steal them.
  const int busy = std::min(count, num_threads_);
  for (int i = 0; i < busy; ++i) {
    const int tasks = first_task(i + 1, num_threads_, count) - first_task(i, num_threads_, count);
    threads_[i].unclaimed.store(tasks, std::memory_order_release);
  }
  for (int i = 1; i < busy; ++i) wake(threads_[i]);
  run_tasks(0);
  const auto all_finished = [this] {
    int64_t finished = 0;
    for (const Thread& thread : threads_) finished += thread.finished;
    return finished == dealt_;
  };
  while (!all_finished()) wait(threads_[0], all_finished, kCallerSpinUs);
}

void ThreadPool::run_alone(int count, const void* closure, Call call) {
  void* local = threads_[0].local.reserve(0);
  if (!task_seconds) {
    for (int task = 0; task < count; ++task) call(closure, task, local);
    return;
  }
  std::vector<double>& seconds = task_seconds->emplace_back(count);
  auto last = Clock::now();
  for (int task = 0; task < count; ++task) {
    call(closure, task, local);
    const auto now = Clock::now();
    seconds[task] = std::chrono::duration<double>(now - std::exchange(last, now)).count();
  }
}

void ThreadPool::run_tasks(int thread) {
  Thread& self = threads_[thread];
  void* local = self.local.reserve(0);
  for (int step = 0; step < num_threads_; ++step) {
    const int owner = (thread + step) % num_threads_;
    std::atomic<int>& unclaimed = threads_[owner].unclaimed;
    int done = 0;
    for (int left = unclaimed; left > 0;) {
      if (!unclaimed.compare_exchange_weak(left, left - 1)) continue;
      call_(closure_, first_task(owner + 1, num_threads_, count_) - left, local);
      ++done;
      --left;
    }
    if (done == 0) continue;
    self.finished += done;
    if (thread != 0) wake(threads_[0]);
  }
}

void ThreadPool::worker_loop(int thread) {
  Thread& self = threads_[thread];
  while (!stopping_) {
    run_tasks(thread);
    wait(self, [&] { return self.unclaimed > 0 || stopping_; }, kWorkerSpinUs);
  }
}

// Returns once `ready`, or once woken: a worker whose tasks were stolen as it woke spins again.
template <class Ready>
void ThreadPool::wait(Thread& self, const Ready& ready, int spin_us) {
  const auto spin = [&] {
    for (int i = 0; i < 128; ++i) {
      if (ready()) return true;
      cpu_relax();
    }
    return false;
  };
  if (spin()) return;
  for (auto end = Clock::now() + std::chrono::microseconds(spin_us); Clock::now() < end;) {
    if (spin()) return;
    std::this_thread::yield();  // with more threads than cores, the one we wait for needs this one
  }
  std::unique_lock lock(self.mutex);
  self.asleep = true;
  if (!ready()) self.woken.wait(lock, [&] { return !self.asleep; });
  self.asleep = false;
}

void ThreadPool::wake(Thread& sleeper) {
  if (!sleeper.asleep) return;
  std::lock_guard lock(sleeper.mutex);
  sleeper.asleep = false;
  sleeper.woken.notify_one();
}

}  // namespace rbln
