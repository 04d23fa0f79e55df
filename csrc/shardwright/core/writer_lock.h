#pragma once

#include <filesystem>

#include "shardwright/core/error.h"

namespace shardwright {

inline constexpr const char* kLockName = ".shardwright-lock";

// Another writer holds the folder.
class FolderBusy : public Error {
 public:
  using Error::Error;
};

// Keeps other writers out of a folder: threads, processes, and hosts that share the file system's
// locks. The kernel holds the lock, so it ends with its process, and a forked child has no part in
// it. A file system that has no locks keeps nobody out.
class WriterLock {
 public:
  // Makes the folder if there is none. It throws FolderBusy, and does not wait.
  explicit WriterLock(const std::filesystem::path& folder);
  WriterLock(const WriterLock&) = delete;
  WriterLock& operator=(const WriterLock&) = delete;
  ~WriterLock() { release(); }

  // Whether it holds the folder that has this name now. A lock follows its folder's renaming.
  bool holds(const std::filesystem::path& folder) const;
  // Removes the lock's file, and lets others in.
  void release() noexcept;

 private:
  // Returns 0 or an errno, which is ENOENT if the last holder has just removed the file.
  int try_to_lock(const std::filesystem::path& folder);
  void close_files() noexcept;

  int folder_ = -1;
  int file_ = -1;
};

}  // namespace shardwright
