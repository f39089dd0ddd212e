// Shares tasks between the calling thread and helpers from a pool.
//
// The caller works too, and never waits for a helper that has not started. So a helper that wakes
// late holds nobody up, and the program goes on in the thread whose cache is warm.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

namespace jaxcast::cpu {

using Clock = std::chrono::steady_clock;

// Each seat has a share of neighbouring tasks, so that its thread reads memory in order.
class Job {
 public:
  Job(uint64_t tasks, uint64_t seats, const std::function<void(uint64_t)>& task)
      : task_(task), shares_(seats), unfinished_(tasks) {
    for (uint64_t i = 0; i < seats; ++i) {
      shares_[i].next = tasks * i / seats;
      shares_[i].end = tasks * (i + 1) / seats;
    }
  }

  // Takes the seat's share, and then what is left of the others. Returns how many tasks it did.
  uint64_t Work(uint64_t seat) {
    uint64_t count = 0;
    for (uint64_t i = 0; i < shares_.size(); ++i) {
      Share& share = shares_[(seat + i) % shares_.size()];
      for (uint64_t next; share.next < share.end && (next = share.next++) < share.end; ++count) {
        task_(next);
      }
    }
    return count;
  }

  void Report(uint64_t finished) { unfinished_ -= finished; }

  // A helper is at most one task behind. Giving up the core can cost milliseconds, so spin first.
  void Wait() const {
    const auto patience = Clock::now() + std::chrono::microseconds(100);
    while (unfinished_ > 0) {
      if (Clock::now() > patience) std::this_thread::yield();
    }
  }

 private:
  struct Share {
    std::atomic<uint64_t> next;
    uint64_t end;
    char padding[64];  // so that no two are in one line of the cache
  };

  // A late helper outlives this. It finds no task left, and so never calls it.
  const std::function<void(uint64_t)>& task_;
  std::vector<Share> shares_;
  std::atomic<uint64_t> unfinished_;
};

// Where a helper stays a moment for its next job. Waking a thread takes as long as one of a small
// model's products, and those come close together.
class alignas(64) Seat {
 public:
  // Returns false if no helper is here.
  bool Offer(const std::shared_ptr<Job>& job) {
    if (!Change(kWaiting, kOffering)) return false;
    job_ = job;
    state_ = kOffered;
    return true;
  }

  // Returns false if another helper is here. Otherwise, call `Wait`.
  bool Take() { return Change(kEmpty, kWaiting); }

  // Gives the next job, or none if it does not come soon. The seat is then empty.
  std::shared_ptr<Job> Wait() {
    const auto patience = Clock::now() + std::chrono::microseconds(100);
    while (state_ != kOffered) {
      if (Clock::now() < patience) continue;
      if (Change(kWaiting, kEmpty)) return nullptr;
      std::this_thread::yield();
    }
    auto job = std::move(job_);
    state_ = kEmpty;
    return job;
  }

 private:
  enum State { kEmpty, kWaiting, kOffering, kOffered };

  bool Change(State from, State to) { return state_.compare_exchange_strong(from, to); }

  std::atomic<State> state_{kEmpty};
  std::shared_ptr<Job> job_;
};

// Calls `task` with each number below `tasks`, on up to `threads` threads, and waits for all.
// `schedule(function)` hands a helper's work to the pool.
template <class Schedule>
void ShareTasks(uint64_t tasks, uint64_t threads, bool helpers_stay, Schedule schedule,
                const std::function<void(uint64_t)>& task) {
  constexpr uint64_t kSeats = 64;
  static Seat* const seats = new Seat[kSeats];  // Helpers may still be there as the process ends.
  const uint64_t count = std::min(tasks, threads);
  if (count < 2) {
    for (uint64_t i = 0; i < tasks; ++i) task(i);
    return;
  }
  const auto first = std::make_shared<Job>(tasks, count, task);
  for (uint64_t i = 1; i < count; ++i) {
    if (i < kSeats && seats[i].Offer(first)) continue;
    schedule([job = first, i, stays = helpers_stay && i < kSeats]() mutable {
      while (job) {
        const uint64_t finished = job->Work(i);
        const bool is_seated = stays && seats[i].Take();  // before the caller can want it again
        job->Report(finished);
        job = is_seated ? seats[i].Wait() : nullptr;
      }
    });
  }
  first->Report(first->Work(0));
  first->Wait();
}

}  // namespace jaxcast::cpu
