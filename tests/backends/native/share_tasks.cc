// Shares many small jobs among real threads, from several callers at once, and prints how many
// tasks did not run exactly once. See test_simulated_threads.py.
#include <cstdio>
#include <mutex>

#include "cpu/shared_tasks.h"

int main() {
  std::mutex mutex;
  std::vector<std::thread> helpers, callers;
  const auto schedule = [&](auto work) {
    const std::lock_guard<std::mutex> lock(mutex);
    helpers.emplace_back(std::move(work));
  };
  std::atomic<uint64_t> total{0}, wrong{0};
  for (int caller = 0; caller < 3; ++caller) {
    callers.emplace_back([&, caller] {
      for (uint64_t job = 0; job < 150; ++job) {
        // The last job has more threads than there are seats.
        const uint64_t tasks = job == 149 ? 100 : job % 10, threads = job == 149 ? 70 : job % 4;
        std::vector<int> runs(tasks);
        jaxcast::cpu::ShareTasks(tasks, threads, caller > 0, schedule, [&](uint64_t task) {
          if (job % 3 == 0) std::this_thread::yield();
          ++runs[task];
        });
        total += tasks;
        wrong += tasks - std::count(runs.begin(), runs.end(), 1);
      }
    });
  }
  for (std::thread& caller : callers) caller.join();
  for (std::thread& helper : helpers) helper.join();
  printf("%d of %d", static_cast<int>(wrong), static_cast<int>(total));
}
