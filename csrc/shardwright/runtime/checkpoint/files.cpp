#include "shardwright/runtime/checkpoint/files.h"

#include <c10/util/ScopeExit.h>
#include <fcntl.h>
#include <unistd.h>

#include <filesystem>

#include "shardwright/core/checkpoint/checksum.h"
#include "shardwright/core/checkpoint/safetensors.h"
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

void write_all_at(int descriptor, const std::string& path, int64_t offset, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = pwrite(descriptor, bytes.data(), bytes.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) fail_with_errno("write", path);
    offset += count;
    bytes.remove_prefix(count);
  }
}

// Writes from the byte `start` a block at a time, so that each is still in the cache when its
// checksum is taken.
void write_blocks(int descriptor, const std::string& path, int64_t start,
                  const std::vector<std::pair<std::string, at::Tensor>>& tensors,
                  int64_t block_bytes, std::vector<uint32_t>& checksums) {
  int64_t done = 0;
  [[maybe_unused]] int64_t flushed = 0;
  for (const auto& [key, tensor] : tensors) {
    const at::Tensor values = on_host_in_order(tensor);
    for (std::string_view rest = bytes_in(values); !rest.empty();) {
      const std::string_view part = rest.substr(0, block_bytes - done % block_bytes);
      write_all_at(descriptor, path, start + done, part);
      checksums[done / block_bytes] = crc32c(part, checksums[done / block_bytes]);
      done += std::ssize(part);
      rest.remove_prefix(part.size());
    }
#ifdef __linux__
    // The disk then works while the rest is still being copied.
    constexpr int64_t kBatchBytes = 8U << 20U;
    if (done - flushed < kBatchBytes) continue;
    sync_file_range(descriptor, start + flushed, done - flushed, SYNC_FILE_RANGE_WRITE);
    flushed = done;
#endif
  }
}

}  // namespace

ShardFile write_shard_file(const std::filesystem::path& path,
                           std::vector<std::pair<std::string, at::Tensor>> tensors,
                           int64_t block_bytes, bool writes_values) {
  // The widest elements first, so that each tensor is aligned.
  std::ranges::stable_sort(tensors, {},
                           [](const auto& entry) { return -entry.second.element_size(); });
  std::vector<SafetensorsEntry> entries;
  int64_t data_bytes = 0;
  for (const auto& [key, tensor] : tensors) {
    entries.push_back({key, stored_dtype_names().at(tensor.scalar_type()), tensor.sizes().vec()});
    data_bytes += tensor.numel() * tensor.element_size();
  }
  // The header is written last, but its size does not depend on the checksums' values.
  std::vector<uint32_t> checksums(block_count(data_bytes, block_bytes));
  const auto make_header = [&] {
    return safetensors_header(entries, {{"checksums", checksums_to_hex(checksums)}});
  };
  const int64_t start = std::ssize(make_header());
  const int descriptor = open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (descriptor < 0) fail_with_errno("create", path);
  const auto closing = c10::make_scope_exit([&] { close(descriptor); });
  if (writes_values) {
    write_blocks(descriptor, path, start, tensors, block_bytes, checksums);
  } else {
    std::filesystem::resize_file(path, start + data_bytes);
  }
  const std::string header = make_header();
  write_all_at(descriptor, path, 0, header);
  if (fsync(descriptor) != 0) fail_with_errno("write", path);
  return {path.filename(), start + data_bytes, start, {crc32c(header)}};
}

FileReader::FileReader(const std::filesystem::path& folder, const ShardFile& file)
    : path_(folder / file.name) {
  std::error_code error;
  const auto size = std::filesystem::file_size(path_, error);
  if (error) fail("cannot read ", path_, ": ", error.message());
  if (std::cmp_not_equal(size, file.bytes))
    fail(path_, " is damaged: it has ", size, " bytes, and was written with ", file.bytes);
  descriptor_ = open(path_.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor_ < 0) fail_with_errno("read", path_);
}

FileReader::~FileReader() { close(descriptor_); }

void FileReader::read(int64_t offset, std::span<char> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = pread(descriptor_, bytes.data(), bytes.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_with_errno("read", path_);
    if (count == 0) fail(path_, " is damaged: it ends at byte ", offset);
    offset += count;
    bytes = bytes.subspan(count);
  }
}

std::string_view FileReader::read_checked(Range bytes, uint32_t checksum) {
  buffer_.resize(bytes.size());
  read(bytes.begin, buffer_);
  if (crc32c(buffer_) != checksum) {
    fail(path_, " is damaged: its bytes ", bytes.begin, " to ", bytes.end,
         " do not match their checksum");
  }
  return buffer_;
}

uint32_t checksum_of(const at::Tensor& plain, uint32_t before) {
  return crc32c(bytes_in(on_host_in_order(plain)), before);
}

const std::map<at::ScalarType, std::string>& stored_dtype_names() {
  static const std::map<at::ScalarType, std::string> names{
      {at::kDouble, "F64"},         {at::kFloat, "F32"},        {at::kHalf, "F16"},
      {at::kBFloat16, "BF16"},      {at::kLong, "I64"},         {at::kInt, "I32"},
      {at::kShort, "I16"},          {at::kChar, "I8"},          {at::kUInt64, "U64"},
      {at::kUInt32, "U32"},         {at::kUInt16, "U16"},       {at::kByte, "U8"},
      {at::kBool, "BOOL"},          {at::kComplexFloat, "C64"}, {at::kFloat8_e4m3fn, "F8_E4M3"},
      {at::kFloat8_e5m2, "F8_E5M2"}};
  return names;
}

at::ScalarType dtype_named(const std::string& name) {
  for (const auto& [dtype, stored] : stored_dtype_names()) {
    if (stored == name) return dtype;
  }
  fail(name, " is not a dtype");
}

}  // namespace shardwright
