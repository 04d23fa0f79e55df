#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>

#include "shardwright/core/checkpoint/manifest.h"
#include "shardwright/core/writer_lock.h"

// Puts a checkpoint in its place, so that a kill at any moment leaves the old one or the new.

namespace shardwright {

// Tests set a probe in order to kill a rank at each point of a save. It is called before every
// change to the disk and every agreement.
void set_save_probe(std::function<void()> probe);
void call_save_probe();

// Fails for an address such as s3://bucket/run, which would make a local folder named "s3:".
void expect_local_path(const std::string& path);

void sync_to_disk(const std::filesystem::path& path);

// Whether the folder was written as a checkpoint. It may have been damaged since.
bool is_checkpoint(const std::filesystem::path& folder);

// A place for the new files of a folder, which no other writer gets until this one closes.
class StagingFolder {
 public:
  // Clears away what a killed writer has left. It throws FolderBusy if one is at work.
  explicit StagingFolder(const std::filesystem::path& folder);
  ~StagingFolder() { close(); }

  // It lies within the folder if that exists, and otherwise beside it, to be renamed.
  const std::filesystem::path& path() const { return path_; }
  // Removes what has not been put in place, as far as it can, and lets other writers in.
  void close() noexcept;

 private:
  std::filesystem::path path_;
  std::unique_ptr<WriterLock> lock_;
};

// Writes the manifest, and puts the staged files in place. One rename decides: that of the folder
// if it is new, and otherwise that of the manifest.
void commit_checkpoint(const std::filesystem::path& folder, const std::filesystem::path& staging,
                       const Manifest& manifest);

// Makes it stop being a checkpoint at once, and not file by file. The user's own files stay. It
// throws FolderBusy if another job is writing there.
void remove_checkpoint(const std::filesystem::path& folder);

// Splits a name such as step-10 into its prefix and its number, and fails if it has none.
std::pair<std::string, int64_t> split_series_name(const std::filesystem::path& folder);
// Finds the folders whose names are the prefix and a number.
std::map<int64_t, std::filesystem::path> numbered_folders(const std::filesystem::path& parent,
                                                          const std::string& prefix);
// Removes the checkpoints of the folder's series that come before the `count` that end with it.
void keep_last_checkpoints(const std::filesystem::path& folder, int64_t count);

}  // namespace shardwright
