#include "shardwright/core/writer_lock.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <fstream>
#include <mutex>
#include <set>
#include <utility>

namespace shardwright {
namespace {

constexpr int kLockAttempts = 100;

struct LockFiles {
  std::mutex mutex;
  std::set<int*> descriptors;
};

// Lists the open files of locks, so that a forked child closes them. A data loader's worker would
// otherwise keep the lock of a job that has died.
LockFiles& lock_files() {
  static LockFiles* const files = [] {
    pthread_atfork([] { lock_files().mutex.lock(); }, [] { lock_files().mutex.unlock(); },
                   [] {
                     for (int* const descriptor : std::exchange(lock_files().descriptors, {}))
                       close(std::exchange(*descriptor, -1));
                     lock_files().mutex.unlock();
                   });
    return new LockFiles();
  }();
  return *files;
}

// Leaves a note for those who are refused. The lock works without it.
void sign_lock_file(int file) {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  const std::string holder = concatenate(" (process ", getpid(), " on ", host.data(), ")\n");
  [[maybe_unused]] const ssize_t written = pwrite(file, holder.data(), holder.size(), 0);
  // Another user must be able to take over what a dead job has left.
  fchmod(file, 0666);
}

}  // namespace

WriterLock::WriterLock(const std::filesystem::path& folder) {
  std::error_code making;
  int error = ENOENT;
  for (int attempt = 0; attempt < kLockAttempts && (error == ENOENT || error == ESTALE);
       ++attempt) {
    create_directories(folder, making);
    error = try_to_lock(folder);
    if (error == 0) return;
    close_files();
  }
  if (error == EAGAIN) {
    std::string holder;
    std::getline(std::ifstream(folder / kLockName), holder);
    throw FolderBusy(concatenate("another job is writing there", holder,
                                 ". Wait until it has ended, or choose another folder"));
  }
  throw std::filesystem::filesystem_error(
      "cannot lock", folder, making ? making : std::error_code(error, std::generic_category()));
}

int WriterLock::try_to_lock(const std::filesystem::path& folder) {
  folder_ = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (folder_ < 0) return errno;
  {
    const std::scoped_lock no_fork(lock_files().mutex);
    file_ = openat(folder_, kLockName, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
    if (file_ < 0) return errno;
    lock_files().descriptors.insert(&file_);
  }
  // Cluster file systems share these locks between hosts, which not all do with flock's.
  struct flock whole{};
  whole.l_type = F_WRLCK;
  if (fcntl(file_, F_OFD_SETLK, &whole) != 0 && (errno == EAGAIN || errno == EACCES)) return EAGAIN;
  if (!holds(folder)) return ENOENT;
  sign_lock_file(file_);
  return 0;
}

bool WriterLock::holds(const std::filesystem::path& folder) const {
  struct stat own{};
  struct stat named{};
  return fstat(file_, &own) == 0 && stat((folder / kLockName).c_str(), &named) == 0 &&
         own.st_dev == named.st_dev && own.st_ino == named.st_ino;
}

void WriterLock::release() noexcept {
  // Whoever has opened the file meanwhile finds that it has lost its name, and starts again.
  if (file_ >= 0) unlinkat(folder_, kLockName, 0);
  close_files();
}

void WriterLock::close_files() noexcept {
  const std::scoped_lock no_fork(lock_files().mutex);
  lock_files().descriptors.erase(&file_);
  if (file_ >= 0) close(std::exchange(file_, -1));
  if (folder_ >= 0) close(std::exchange(folder_, -1));
}

}  // namespace shardwright
