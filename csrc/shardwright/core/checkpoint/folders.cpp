#include "shardwright/core/checkpoint/folders.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <fstream>
#include <ranges>
#include <set>

#include "shardwright/core/error.h"

namespace shardwright {
namespace {

namespace fs = std::filesystem;

constexpr const char* kUnfinished = ".unfinished";

std::function<void()>& save_probe() {
  // Never destroyed: it may hold a Python function.
  static auto* const probe = new std::function<void()>();
  return *probe;
}

std::vector<fs::path> folder_entries(const fs::path& folder) {
  return {fs::directory_iterator(folder), fs::directory_iterator()};
}

fs::path staging_beside(const fs::path& folder) {
  return folder.parent_path() / ("." + folder.filename().string() + kUnfinished);
}

bool is_shard_path(const fs::path& path) { return is_shard_file_name(path.filename().string()); }

void rename_probed(const fs::path& from, const fs::path& to) {
  call_save_probe();
  fs::rename(from, to);
}

void remove_probed(const fs::path& path) {
  call_save_probe();
  fs::remove(path);
}

// Removes all that a folder holds but its lock, as far as it can.
void clear_folder(const fs::path& folder) {
  std::error_code ignored;
  const std::vector<fs::path> paths(fs::directory_iterator(folder, ignored), {});
  for (const fs::path& path : paths) {
    if (path.filename() == kLockName) continue;
    call_save_probe();
    fs::remove_all(path, ignored);
  }
}

// Removes a folder, unless another writer takes it as soon as it is empty.
void discard_locked(const fs::path& folder, WriterLock& lock) {
  clear_folder(folder);
  lock.release();
  rmdir(folder.c_str());
}

// Removes the staging folder of a killed writer, and throws FolderBusy for that of a live one.
void discard_leftover(const fs::path& staging) {
  if (!fs::is_directory(fs::symlink_status(staging))) return;
  WriterLock lock(staging);
  discard_locked(staging, lock);
}

// Leaves a folder that another job is writing, or that the user has made read-only.
void remove_unless_in_use(void (*remove)(const fs::path&), const fs::path& folder) {
  try {
    if (access(folder.c_str(), W_OK) == 0) remove(folder);
  } catch (const FolderBusy&) {
    return;
  }
}

// Reads the number of a name that is the prefix, digits and the suffix.
std::optional<int64_t> number_between(const std::string& name, const std::string& prefix,
                                      std::string_view suffix) {
  if (!name.starts_with(prefix) || name[prefix.size()] == '-') return std::nullopt;
  int64_t number = 0;
  const auto [end, error] =
      std::from_chars(name.data() + prefix.size(), name.data() + name.size(), number);
  if (error != std::errc() || suffix != end) return std::nullopt;
  return number;
}

}  // namespace

void set_save_probe(std::function<void()> probe) { save_probe() = std::move(probe); }

void call_save_probe() {
  if (save_probe()) save_probe()();
}

void expect_local_path(const std::string& path) {
  // A path that has been normalised keeps only one of the slashes.
  const size_t slash = path.find('/');
  if (slash != std::string::npos && slash > 1 && path[slash - 1] == ':')
    fail("it is an address, and only local paths work. Mount that store, or copy the files");
}

void sync_to_disk(const fs::path& path) {
  call_save_probe();
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  const int error = descriptor < 0 || fsync(descriptor) != 0 ? errno : 0;
  if (descriptor >= 0) close(descriptor);
  if (error != 0) throw fs::filesystem_error("cannot sync", path, {error, std::generic_category()});
}

bool is_checkpoint(const fs::path& folder) {
  if (!fs::is_regular_file(folder / kManifestName)) return false;
  std::string start(200, ' ');
  std::ifstream(folder / kManifestName).read(start.data(), std::ssize(start));
  return start.find(kCheckpointFormat) != std::string::npos ||
         std::ranges::any_of(folder_entries(folder), is_shard_path);
}

StagingFolder::StagingFolder(const fs::path& folder) {
  std::vector<fs::path> made;
  for (fs::path path = fs::absolute(folder).parent_path(); !fs::exists(path);
       path = path.parent_path())
    made.push_back(path);
  call_save_probe();
  if (!fs::exists(fs::symlink_status(folder))) {
    path_ = staging_beside(folder);
    if (fs::is_symlink(path_)) fail("cannot clear ", path_.string(), ", which is a link");
    lock_ = std::make_unique<WriterLock>(path_);
  }
  // Another writer may have put it there just now. It may also be a mount point, so files can only
  // be moved within it.
  if (fs::exists(fs::symlink_status(folder))) {
    close();
    path_ = folder / kUnfinished;
    lock_ = std::make_unique<WriterLock>(folder);
    if (!fs::is_directory(fs::symlink_status(path_)) && !fs::create_directory(path_))
      fail("cannot clear ", path_.string(), ", which is a link");
  }
  clear_folder(path_);
  for (const fs::path& path : made) sync_to_disk(path.parent_path());
}

void StagingFolder::close() noexcept {
  if (!lock_) return;
  try {
    if (lock_->holds(path_)) {
      discard_locked(path_, *lock_);
    } else if (path_.filename() == kUnfinished && lock_->holds(path_.parent_path())) {
      clear_folder(path_);
      remove_probed(path_);
    }
    // NOLINTNEXTLINE(bugprone-empty-catch): the next writer clears what stays.
  } catch (...) {
  }
  lock_.reset();
}

void commit_checkpoint(const fs::path& folder, const fs::path& staging, const Manifest& manifest) {
  for (const ShardFile& file : manifest.files) {
    std::error_code ignored;
    if (std::cmp_not_equal(fs::file_size(staging / file.name, ignored), file.bytes)) {
      fail("the first rank cannot see ", (staging / file.name).string(),
           "; all ranks must share the folder");
    }
  }
  call_save_probe();
  std::ofstream text(staging / kManifestName);
  text << manifest_to_text(manifest);
  text.close();
  if (!text) {
    fail("cannot write ", (staging / kManifestName).string(), ": ",
         std::generic_category().message(errno));
  }
  sync_to_disk(staging / kManifestName);
  if (staging.parent_path() != folder) {
    sync_to_disk(staging);
    rename_probed(staging, folder);
    sync_to_disk(folder.parent_path());
    return;
  }
  std::set<std::string> names;
  for (const ShardFile& file : manifest.files) {
    rename_probed(staging / file.name, folder / file.name);
    names.insert(file.name);
  }
  sync_to_disk(folder);
  rename_probed(staging / kManifestName, folder / kManifestName);
  sync_to_disk(folder);
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    if (is_shard_path(entry) && !names.contains(entry.path().filename())) remove_probed(entry);
  }
}

void remove_checkpoint(const fs::path& folder) {
  if (fs::is_symlink(folder)) {
    remove_probed(folder);
    return;
  }
  WriterLock lock(folder);
  const std::vector<fs::path> paths = folder_entries(folder);
  if (std::ranges::all_of(paths, [](const fs::path& path) {
        return is_shard_path(path) || path.filename() == kManifestName ||
               path.filename() == kUnfinished || path.filename() == kLockName;
      })) {
    discard_leftover(staging_beside(folder));
    rename_probed(folder, staging_beside(folder));
    discard_locked(staging_beside(folder), lock);
    return;
  }
  remove_probed(folder / kManifestName);
  for (const fs::path& path : paths) {
    if (is_shard_path(path)) remove_probed(path);
  }
}

std::pair<std::string, int64_t> split_series_name(const fs::path& folder) {
  const std::string name = folder.filename();
  const std::string prefix = name.substr(0, name.find_last_not_of("0123456789") + 1);
  const std::optional<int64_t> number = number_between(name, prefix, "");
  if (!number) fail("keep needs a name that ends in a number, such as step-10, not ", name);
  return {prefix, *number};
}

std::map<int64_t, fs::path> numbered_folders(const fs::path& parent, const std::string& prefix) {
  std::map<int64_t, fs::path> found;
  if (!fs::is_directory(parent)) return found;
  for (const fs::path& path : folder_entries(parent)) {
    const std::optional<int64_t> number = number_between(path.filename(), prefix, "");
    if (number && fs::is_directory(path)) found[*number] = path;
  }
  return found;
}

void keep_last_checkpoints(const fs::path& folder, int64_t count) {
  const auto [prefix, own] = split_series_name(folder);
  const std::map<int64_t, fs::path> series = numbered_folders(folder.parent_path(), prefix);
  for (const auto& [number, path] : std::views::reverse(series)) {
    if (number >= own || !is_checkpoint(path)) continue;
    if (--count < 1) remove_unless_in_use(remove_checkpoint, path);
  }
  for (const fs::path& path : folder_entries(folder.parent_path())) {
    if (number_between(path.filename(), "." + prefix, kUnfinished).value_or(own) < own)
      remove_unless_in_use(discard_leftover, path);
  }
}

}  // namespace shardwright
