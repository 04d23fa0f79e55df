#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace shardwright {

// Memory that several processes of one user share. It has no name in any file system, so it goes
// with the last of them, however they end.
class SharedSegment {
 public:
  // Where another process of the host finds it, for as long as its maker keeps it.
  struct Address {
    int32_t process = 0;
    int32_t descriptor = -1;
    // Tells it from whatever else a process of that number has open.
    uint64_t token = 0;
  };

  // Both give null if they cannot. All pages are reserved at once, and hold zeros.
  static std::unique_ptr<SharedSegment> make(size_t size);
  static std::unique_ptr<SharedSegment> open(const Address& address, size_t size);

  ~SharedSegment();
  SharedSegment(const SharedSegment&) = delete;
  SharedSegment& operator=(const SharedSegment&) = delete;

  std::byte* data() const { return data_; }
  Address address() const;

  // A claim lasts until its process ends or drops the segment. Its children do not inherit it.
  bool claim(int place) const;
  bool is_claimed_by_another_process(int place) const;

 private:
  SharedSegment(int descriptor, uint64_t token) : descriptor_(descriptor), token_(token) {}
  bool map(size_t size);

  int descriptor_;
  uint64_t token_;
  std::byte* data_ = nullptr;
  size_t size_ = 0;
};

// The same for the processes that can open each other's segments.
uint64_t neighbourhood_of_this_process();

}  // namespace shardwright
