#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

namespace dtr::engine {

// A vector that needs no heap for up to N elements. The engine may not use c10's.
template <typename T, std::size_t N>
class ShortVector {
 public:
  ShortVector() = default;
  ShortVector(const ShortVector&) = delete;
  ShortVector& operator=(const ShortVector&) = delete;
  ~ShortVector() {
    if (data_ != inline_.data()) delete[] data_;
  }

  std::size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T* begin() { return data_; }
  T* end() { return data_ + size_; }
  const T* begin() const { return data_; }
  const T* end() const { return data_ + size_; }
  T& operator[](std::size_t index) { return data_[index]; }
  const T& operator[](std::size_t index) const { return data_[index]; }
  T& back() { return data_[size_ - 1]; }

  void push_back(T element) {
    if (size_ == capacity_) grow();
    data_[size_++] = element;
  }
  void pop_back() { --size_; }

 private:
  void grow() {
    T* larger = new T[2 * std::size_t{capacity_}];
    std::copy(begin(), end(), larger);
    if (data_ != inline_.data()) delete[] data_;
    data_ = larger;
    capacity_ *= 2;
  }

  std::array<T, N> inline_;
  T* data_ = inline_.data();
  std::uint32_t size_ = 0;
  std::uint32_t capacity_ = N;
};

}  // namespace dtr::engine
