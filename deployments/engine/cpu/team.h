// Shares tasks among torch's threads.
//
// A parallel region ends only when every thread has been through it, so one that the system has put aside holds up
// all. A decoding step has hundreds of small regions. Inside `ThreadTeam::lead` there is one for the whole step, and a
// thread that is away merely takes no task.
#pragma once

#include <ATen/Parallel.h>
#include <c10/util/FunctionRef.h>
#include <omp.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <exception>
#include <thread>
#include <vector>

using Task = c10::function_ref<void(int)>;

class ThreadTeam {
 public:
  // While the others have no task, each calls `meanwhile(thread, threads)`, which says whether it had anything to do.
  static void lead(c10::function_ref<void()> work, auto meanwhile) {
    const int threads = at::get_num_threads();
    ThreadTeam team(threads);
    std::atomic<bool> dismissed = false;
    std::exception_ptr failure;
#pragma omp parallel num_threads(threads)
    if (const int thread = omp_get_thread_num(); thread == 0) {
      current = &team;
      try {
        work();
      } catch (...) {
        failure = std::current_exception();
      }
      current = nullptr;
      dismissed = true;
    } else {
      auto own = meanwhile;  // a copy, so that it can keep state for this thread
      for (int idle = 0; !dismissed; idle = team.take_all(thread) || own(thread, threads) ? 0 : idle + 1) {
        if (idle) idle < PATIENCE ? relax() : std::this_thread::yield();
      }
    }
    if (failure) std::rethrow_exception(failure);
  }

  // Runs task(0) to task(count - 1), which must not throw. Each thread has an equal run of them, which it takes in
  // order. When that is done, it helps with the others' runs.
  static void share(int count, Task task) {
    if (!current) {
      ThreadTeam team(std::clamp(count, 1, at::get_num_threads()));
      team.offer(count, task);
      return at::parallel_for(0, team.runs.size(), 1, [&](int64_t thread, int64_t) { team.take_all(thread); });
    }
    ThreadTeam& team = *current;
    team.offer(count, task);
    team.take_all(0);
    const auto patient_until = std::chrono::steady_clock::now() + std::chrono::microseconds(300);
    while (team.unfinished) {  // sleeping offers this core to a thread that was put aside in the middle of its task
      std::chrono::steady_clock::now() < patient_until ? relax() : std::this_thread::sleep_for(NAP);
    }
  }

 private:
  static constexpr int PATIENCE = 1000;
  static constexpr std::chrono::microseconds NAP{20};
  static inline thread_local ThreadTeam* current = nullptr;

  struct alignas(64) Run {  // in a cache line of its own
    std::atomic<int> left = 0;
    int end = 0;
  };

  std::vector<Run> runs;
  Task task;  // this and each run's `end` are read only by a thread that holds an unfinished task
  std::atomic<int> unfinished = 0;

  explicit ThreadTeam(int threads) : runs(threads) {}

  void offer(int count, Task given) {
    task = given;
    unfinished = count;
    const int64_t threads = runs.size();
    for (int thread = threads - 1; thread >= 0; thread--) {  // so that no helper starts on the leader's run
      runs[thread].end = int64_t(count) * (thread + 1) / threads;
      runs[thread].left = runs[thread].end - int64_t(count) * thread / threads;
    }
  }

  bool take_all(int thread) {
    int done = 0;
    for (size_t turn = 0; turn < runs.size(); turn++) {
      Run& run = runs[(thread + turn) % runs.size()];
      for (int seen = run.left; seen > 0;) {
        if (run.left.compare_exchange_weak(seen, seen - 1)) {
          task(run.end - seen--);
          done++;
        }
      }
    }
    if (done) unfinished -= done;
    return done;
  }

  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }
};
