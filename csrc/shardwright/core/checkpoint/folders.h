#pragma once

#include <filesystem>
#include <functional>
#include <map>

#include "shardwright/core/checkpoint/manifest.h"

// Puts a checkpoint in its place, so that a kill at any moment leaves the old one or the new.

namespace shardwright {

// Tests set a probe in order to kill a rank at each point of a save. It is called before every
// change to the disk and every agreement.
void set_save_probe(std::function<void()> probe);
void call_save_probe();

void sync_to_disk(const std::filesystem::path& path);

// Whether the folder was written as a checkpoint. It may have been damaged since.
bool is_checkpoint(const std::filesystem::path& folder);

// Makes an empty folder for the new files, and clears away what a killed save has left.
std::filesystem::path make_staging(const std::filesystem::path& folder);
// Removes a folder with all that it holds, as far as it can.
void discard_folder(const std::filesystem::path& folder);

// Writes the manifest, and puts the staged files in place. One rename decides: that of the folder
// if it is new, and otherwise that of the manifest.
void commit_checkpoint(const std::filesystem::path& folder, const std::filesystem::path& staging,
                       const Manifest& manifest);

// Makes it stop being a checkpoint at once, and not file by file. The user's own files stay.
void remove_checkpoint(const std::filesystem::path& folder);

// Splits a name such as step-10 into its prefix and its number, and fails if it has none.
std::pair<std::string, int64_t> split_series_name(const std::filesystem::path& folder);
// Finds the folders whose names are the prefix and a number.
std::map<int64_t, std::filesystem::path> numbered_folders(const std::filesystem::path& parent,
                                                          const std::string& prefix);
// Removes the checkpoints of the folder's series that come before the `count` that end with it.
void keep_last_checkpoints(const std::filesystem::path& folder, int64_t count);

}  // namespace shardwright
