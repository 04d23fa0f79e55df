#pragma once

#include <ATen/core/Tensor.h>

#include <span>

// Files with a checksum for each block, so that a rank can check just what it reads.

namespace shardwright {

struct CheckedFile {
  std::string path;
  int64_t bytes = 0;
  int64_t block_bytes = 0;
  std::vector<uint32_t> checksums;
};

// Writes the header and then each tensor's elements to a new file, and syncs it to the disk.
CheckedFile write_checked_file(const std::string& path, std::string_view header,
                               const std::vector<at::Tensor>& tensors, int64_t block_bytes);

// Every failure names the file.
class FileReader {
 public:
  // Fails unless the file has the right size.
  explicit FileReader(const CheckedFile& file);
  ~FileReader();
  FileReader(const FileReader&) = delete;
  FileReader& operator=(const FileReader&) = delete;

  void read(int64_t offset, std::span<char> bytes) const;
  // Fails if the block is not as it was written. Returns its size.
  int64_t verify_block(int64_t block);

 private:
  const CheckedFile& file_;
  int descriptor_;
  std::vector<char> buffer_;
};

// Of a tensor's elements in row-major order.
uint32_t checksum_of(const at::Tensor& plain);

}  // namespace shardwright
