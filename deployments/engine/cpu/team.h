// Shares tasks among torch's threads.
//
// A parallel region ends only when every thread has been through it, so one that the system has put aside holds up
// all. A decoding step has hundreds of small regions. Inside `ThreadTeam::lead` there is one for the whole step, and a
// thread that is away merely takes no task.
#pragma once

#include <ATen/Parallel.h>
#include <c10/util/FunctionRef.h>
#include <omp.h>

#include <atomic>
#include <chrono>
#include <exception>
#include <thread>

using Task = c10::function_ref<void(int)>;

class ThreadTeam {
 public:
  static void lead(c10::function_ref<void()> work) {
    ThreadTeam team;
    std::exception_ptr failure;
    at::internal::lazy_init_num_threads();
#pragma omp parallel
    if (omp_get_thread_num() == 0) {
      current = &team;
      try {
        work();
      } catch (...) {
        failure = std::current_exception();
      }
      current = nullptr;
      team.left = DISMISSED;
    } else {
      for (int idle = 0; team.left != DISMISSED; idle = team.take() ? 0 : idle + 1) {
        idle < PATIENCE ? relax() : std::this_thread::yield();
      }
    }
    if (failure) std::rethrow_exception(failure);
  }

  // Runs task(0) to task(count - 1), which must not throw.
  static void share(int count, Task task) {
    ThreadTeam alone;
    ThreadTeam& team = current ? *current : alone;
    team.task = task;
    team.unfinished = team.count = count;
    team.left = count;
    if (!current) return at::parallel_for(0, count, 1, [&](int64_t, int64_t) { while (team.take()) {} });
    while (team.take()) {}
    const auto patient_until = std::chrono::steady_clock::now() + std::chrono::microseconds(300);
    while (team.unfinished) {  // sleeping offers this core to a thread that was put aside in the middle of its task
      std::chrono::steady_clock::now() < patient_until ? relax() : std::this_thread::sleep_for(NAP);
    }
  }

 private:
  static constexpr int DISMISSED = -1, PATIENCE = 1000;
  static constexpr std::chrono::microseconds NAP{20};
  static inline thread_local ThreadTeam* current = nullptr;

  Task task;  // this and the next are read only by a thread that holds an unfinished task
  int count = 0;
  std::atomic<int> left = 0, unfinished = 0;

  bool take() {
    for (int seen = left; seen > 0;) {
      if (left.compare_exchange_weak(seen, seen - 1)) {
        task(count - seen);
        unfinished--;
        return true;
      }
    }
    return false;
  }

  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }
};
