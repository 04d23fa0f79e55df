#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "shardwright/core/checkpoint/manifest.h"

// A rank's file has a checksum for each block, so that a reader can check just what it reads.

namespace shardwright {

// Writes the tensors to a new file under their keys, and syncs it to the disk. Without
// `writes_values` it leaves a hole in their place.
ShardFile write_shard_file(const std::filesystem::path& path,
                           std::vector<std::pair<std::string, at::Tensor>> tensors,
                           int64_t block_bytes, bool writes_values);

// Reads one file. Every failure names it.
class FileReader {
 public:
  // Fails unless the file has the listed size.
  FileReader(const std::filesystem::path& folder, const ShardFile& file);
  ~FileReader();
  FileReader(const FileReader&) = delete;
  FileReader& operator=(const FileReader&) = delete;

  void read(int64_t offset, std::span<char> bytes) const;
  // Fails unless the bytes have this checksum. They stay valid until the next call.
  std::string_view read_checked(Range bytes, uint32_t checksum);

 private:
  std::string path_;
  int descriptor_;
  std::string buffer_;
};

// Computes the CRC-32C of a tensor's elements in row-major order, going on from `before`.
uint32_t checksum_of(const at::Tensor& plain, uint32_t before = 0);

// The dtypes that can be stored, with safetensors' names for them.
const std::map<at::ScalarType, std::string>& stored_dtype_names();
at::ScalarType dtype_named(const std::string& name);

}  // namespace shardwright
