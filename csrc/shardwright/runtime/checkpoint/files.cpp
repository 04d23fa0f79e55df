#include "shardwright/runtime/checkpoint/files.h"

#include <c10/util/ScopeExit.h>
#include <fcntl.h>
#include <unistd.h>

#include <filesystem>

#include "shardwright/core/checkpoint/checksum.h"
#include "shardwright/core/error.h"

namespace shardwright {
namespace {

[[noreturn]] void fail_with_errno(const char* verb, const std::string& path) {
  fail("cannot ", verb, " ", path, ": ", std::generic_category().message(errno));
}

at::Tensor on_host_in_order(const at::Tensor& tensor) {
  return tensor.detach().resolve_conj().resolve_neg().cpu().contiguous();
}

std::string_view bytes_in(const at::Tensor& tensor) {
  return {static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()};
}

// A block at a time, so that its checksum is taken while it is in the cache.
void append_to(CheckedFile& file, int descriptor, std::string_view bytes) {
  while (!bytes.empty()) {
    const int64_t used = file.bytes % file.block_bytes;
    const std::string_view part = bytes.substr(0, file.block_bytes - used);
    const ssize_t count = write(descriptor, part.data(), part.size());
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) fail_with_errno("write", file.path);
    if (used == 0) file.checksums.push_back(0);
    file.checksums.back() = crc32c(part.substr(0, count), file.checksums.back());
    file.bytes += count;
    bytes.remove_prefix(count);
  }
}

}  // namespace

CheckedFile write_checked_file(const std::string& path, std::string_view header,
                               const std::vector<at::Tensor>& tensors, int64_t block_bytes) {
  const int descriptor = open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (descriptor < 0) fail_with_errno("create", path);
  const auto closing = c10::make_scope_exit([&] { close(descriptor); });
  CheckedFile file{path, 0, block_bytes};
  append_to(file, descriptor, header);
  [[maybe_unused]] int64_t started = 0;
  for (const at::Tensor& tensor : tensors) {
    append_to(file, descriptor, bytes_in(on_host_in_order(tensor)));
#ifdef __linux__
    // The disk then works while the rest is still being copied.
    constexpr int64_t kBatchBytes = 8U << 20U;
    if (file.bytes - started < kBatchBytes) continue;
    sync_file_range(descriptor, started, file.bytes - started, SYNC_FILE_RANGE_WRITE);
    started = file.bytes;
#endif
  }
  if (fsync(descriptor) != 0) fail_with_errno("write", path);
  return file;
}

FileReader::FileReader(const CheckedFile& file) : file_(file) {
  std::error_code error;
  const auto size = std::filesystem::file_size(file.path, error);
  if (error) fail("cannot read ", file.path, ": ", error.message());
  if (std::cmp_not_equal(size, file.bytes))
    fail(file.path, " is damaged: it has ", size, " bytes, and was written with ", file.bytes);
  descriptor_ = open(file.path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor_ < 0) fail_with_errno("read", file.path);
}

FileReader::~FileReader() { close(descriptor_); }

void FileReader::read(int64_t offset, std::span<char> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = pread(descriptor_, bytes.data(), bytes.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_with_errno("read", file_.path);
    if (count == 0) fail(file_.path, " is damaged: it ends at byte ", offset);
    offset += count;
    bytes = bytes.subspan(count);
  }
}

int64_t FileReader::verify_block(int64_t block) {
  const int64_t offset = block * file_.block_bytes;
  buffer_.resize(std::min(file_.block_bytes, file_.bytes - offset));
  read(offset, buffer_);
  if (crc32c({buffer_.data(), buffer_.size()}) != file_.checksums.at(block)) {
    fail(file_.path, " is damaged: its bytes ", offset, " to ", offset + std::ssize(buffer_),
         " do not match their checksum");
  }
  return std::ssize(buffer_);
}

uint32_t checksum_of(const at::Tensor& plain) { return crc32c(bytes_in(on_host_in_order(plain))); }

}  // namespace shardwright
