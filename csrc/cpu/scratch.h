// Memory for the length of a task.
#pragma once

#include <cstdint>
#include <memory>

namespace jaxcast::cpu {

// The sanitizer sees where an array ends only on the heap.
#ifdef __SANITIZE_ADDRESS__
constexpr uint64_t kMostOnTheStack = 0;
#else
constexpr uint64_t kMostOnTheStack = 1 << 15;
#endif

// An array that is not initialised. A small one is on the stack, since to allocate it would take a
// tenth of a small product's time.
template <class T>
class Scratch {
 public:
  explicit Scratch(uint64_t count)
      : heap_(count * sizeof(T) > kMostOnTheStack ? new T[count] : nullptr),
        data_(heap_ ? heap_.get() : stack_) {}
  Scratch(const Scratch&) = delete;

  T* get() const { return data_; }
  T& operator[](uint64_t i) const { return data_[i]; }

 private:
  std::unique_ptr<T[]> heap_;
  T* data_;
  T stack_[kMostOnTheStack / sizeof(T) + 1];
};

}  // namespace jaxcast::cpu
