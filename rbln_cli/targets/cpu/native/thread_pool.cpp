#include "thread_pool.h"

#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <new>

namespace rbln {
namespace {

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

ThreadPool::ThreadPool(int threads) : l2_bytes(level2_cache_bytes()), locals_(threads) {
  for (Scratch& local : locals_) local.reserve(kLocalBytes);
  try {
    for (int i = 1; i < threads; ++i) workers_.emplace_back([this, i] { worker_loop(i); });
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  wake();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::dispatch(int count, const void* closure, Call call) {
  if (count <= 1 || workers_.empty()) {
    for (int task = 0; task < count; ++task) call(closure, task, locals_[0].reserve(0));
    return;
  }
  closure_ = closure;
  call_ = call;
  count_ = count;
  unfinished_.store(count, std::memory_order_relaxed);
  unclaimed_ = count;
  wake();
  run_tasks(0);
  wait([this] { return unfinished_ == 0; }, kCallerSpinUs);
}

void ThreadPool::run_tasks(int thread) {
  void* local = locals_[thread].reserve(0);
  int done = 0;
  for (int left = unclaimed_; left > 0;) {
    if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
    call_(closure_, count_ - left, local);
    ++done;
    --left;
  }
  if (done && unfinished_.fetch_sub(done) == done && thread != 0) wake();
}

void ThreadPool::worker_loop(int thread) {
  while (!stopping_) {
    run_tasks(thread);
    wait([this] { return unclaimed_ > 0 || stopping_; }, kWorkerSpinUs);
  }
}

template <class Ready>
void ThreadPool::wait(const Ready& ready, int spin_us) {
  using Clock = std::chrono::steady_clock;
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
  std::unique_lock lock(mutex_);
  ++sleepers_;
  changed_.wait(lock, ready);
  --sleepers_;
}

void ThreadPool::wake() {
  if (sleepers_ == 0) return;
  std::lock_guard lock(mutex_);
  changed_.notify_all();
}

}  // namespace rbln
