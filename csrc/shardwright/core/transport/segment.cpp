#include "shardwright/core/transport/segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <random>

#include "shardwright/core/error.h"
#include "shardwright/core/shape.h"

namespace shardwright {
namespace {

std::string segment_name(uint64_t token) { return concatenate("shardwright-", std::hex, token); }

std::string target_of_link(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::read_symlink(path, ignored);
}

struct flock lock_of(int place) {
  return {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = place, .l_len = 1};
}

// Going past this limit would not fail, but kill the process.
bool is_within_file_limit(size_t size) {
  rlimit limit{};
  return getrlimit(RLIMIT_FSIZE, &limit) == 0 && size <= limit.rlim_cur;
}

}  // namespace

std::unique_ptr<SharedSegment> SharedSegment::make(size_t size) {
  if (!is_within_file_limit(size)) return nullptr;
  std::random_device entropy;
  const uint64_t token = std::uniform_int_distribution<uint64_t>()(entropy);
  const int descriptor = memfd_create(segment_name(token).c_str(), MFD_CLOEXEC);
  if (descriptor < 0) return nullptr;
  std::unique_ptr<SharedSegment> segment(new SharedSegment(descriptor, token));
  // A page that could not be had later would be a SIGBUS in the middle of a step.
  const bool is_ready = fchmod(descriptor, S_IRUSR | S_IWUSR) == 0 &&
                        posix_fallocate(descriptor, 0, static_cast<off_t>(size)) == 0 &&
                        segment->map(size);
  return is_ready ? std::move(segment) : nullptr;
}

std::unique_ptr<SharedSegment> SharedSegment::open(const Address& address, size_t size) {
  const std::string path = concatenate("/proc/", address.process, "/fd/", address.descriptor);
  if (!target_of_link(path).starts_with("/memfd:" + segment_name(address.token))) return nullptr;
  const int descriptor = ::open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (descriptor < 0) return nullptr;
  std::unique_ptr<SharedSegment> segment(new SharedSegment(descriptor, address.token));
  struct stat status{};
  const bool is_ready = fstat(descriptor, &status) == 0 && status.st_uid == geteuid() &&
                        static_cast<size_t>(status.st_size) == size && segment->map(size);
  return is_ready ? std::move(segment) : nullptr;
}

bool SharedSegment::map(size_t size) {
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor_, 0);
  if (data == MAP_FAILED) return false;
  data_ = static_cast<std::byte*>(data);
  size_ = size;
  return true;
}

SharedSegment::~SharedSegment() {
  if (data_ != nullptr) munmap(data_, size_);
  close(descriptor_);
}

SharedSegment::Address SharedSegment::address() const { return {getpid(), descriptor_, token_}; }

bool SharedSegment::claim(int place) const {
  struct flock lock = lock_of(place);
  return fcntl(descriptor_, F_SETLK, &lock) == 0;
}

bool SharedSegment::is_claimed_by_another_process(int place) const {
  struct flock lock = lock_of(place);
  return fcntl(descriptor_, F_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

uint64_t neighbourhood_of_this_process() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  uint64_t hash = geteuid();
  // Containers on networks of their own count as hosts of their own.
  for (const char letter :
       boot + target_of_link("/proc/self/ns/pid") + target_of_link("/proc/self/ns/net")) {
    hash = mix_hash(hash, static_cast<unsigned char>(letter));
  }
  return hash;
}

}  // namespace shardwright
