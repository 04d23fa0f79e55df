#include "shardwright/runtime/tensor/write_watch.h"

#include <ATen/Functions.h>

#include <mutex>
#include <set>

#include "shardwright/runtime/tensor/alias_group.h"

namespace shardwright {
namespace {

struct FollowingWatches {
  std::mutex mutex;
  std::set<WriteWatch*> watches;
};

// It is never freed, because a model may outlive static objects.
FollowingWatches& following_watches() {
  static auto* const following = new FollowingWatches();
  return *following;
}

c10::Storage storage_of(const at::Tensor& plain) {
  return plain.has_storage() ? plain.storage() : c10::Storage();
}

// Tensors may lie side by side in one flat buffer.
bool begins_within(const at::Tensor& alias, const at::Tensor& plain) {
  // `is_alias_of` would read their addresses, which an emptied buffer refuses.
  if (!plain.has_storage() ||
      alias.storage().unsafeGetStorageImpl() != plain.storage().unsafeGetStorageImpl()) {
    return false;
  }
  const int64_t distance =
      alias.storage_offset() * alias.element_size() - plain.storage_offset() * plain.element_size();
  return distance >= 0 && distance < plain.numel() * plain.element_size();
}

// As bytes, NaN equals itself.
at::Tensor as_byte_tensor(const at::Tensor& plain) {
  return plain.detach().contiguous().as_strided({plain.numel()}, {1}).view(at::kByte);
}

}  // namespace

WriteWatch::WriteWatch(at::Tensor tensor) : tensor_(std::move(tensor)) { reset(); }

WriteWatch::~WriteWatch() { follow_aliases(false); }

void WriteWatch::follow_aliases(bool follows) {
  FollowingWatches& following = following_watches();
  const std::scoped_lock lock(following.mutex);
  if (follows) {
    following.watches.insert(this);
  } else {
    following.watches.erase(this);
  }
}

uint64_t WriteWatch::count() const {
  const c10::VariableVersion& version = tensor_.unsafeGetTensorImpl()->version_counter();
  const DistributedImpl* impl = distributed_impl(tensor_);
  uint64_t writes = other_writes_ + (version.enabled() ? version.current_version() : 0);
  for (const c10::VariableVersion& alias : alias_versions_) writes += alias.current_version();
  return writes + (impl != nullptr ? impl->alias_group()->stamp() : 0);
}

void WriteWatch::compare_with_copy() {
  if (!copy_.defined()) return;
  const at::Tensor bytes = as_byte_tensor(local_part_of(tensor_));
  if (bytes.equal(copy_)) return;
  ++other_writes_;
  copy_ = bytes.clone();
}

bool WriteWatch::is_written() {
  compare_with_copy();
  const at::Tensor& local = local_part_of(tensor_);
  return count() != last_count_ || local.storage_offset() != last_offset_ ||
         storage_of(local).unsafeGetStorageImpl() != last_storage_.unsafeGetStorageImpl();
}

bool WriteWatch::reset() {
  const bool was_written = is_written();
  last_count_ = count();
  last_storage_ = storage_of(local_part_of(tensor_));
  last_offset_ = local_part_of(tensor_).storage_offset();
  return was_written;
}

void WriteWatch::forget_arrays() {
  compare_with_copy();
  copy_.reset();
}

std::vector<WriteWatch*> WriteWatch::watching(const at::Tensor& alias) {
  if (distributed_impl(alias) != nullptr || !alias.has_storage()) return {};
  FollowingWatches& following = following_watches();
  const std::scoped_lock lock(following.mutex);
  std::vector<WriteWatch*> found;
  for (WriteWatch* watch : following.watches) {
    if (begins_within(alias, local_part_of(watch->tensor_))) found.push_back(watch);
  }
  return found;
}

void WriteWatch::note_data(const at::Tensor& alias) {
  if (alias.is_inference()) return;
  for (WriteWatch* watch : watching(alias)) {
    std::erase_if(watch->alias_versions_, [&](const c10::VariableVersion& version) {
      if (version.unique()) watch->other_writes_ += version.current_version();
      return version.unique();
    });
    watch->alias_versions_.push_back(alias.unsafeGetTensorImpl()->version_counter());
  }
}

void WriteWatch::note_array(const at::Tensor& tensor) {
  for (WriteWatch* watch : watching(tensor)) {
    if (!watch->copy_.defined())
      watch->copy_ = as_byte_tensor(local_part_of(watch->tensor_)).clone();
  }
}

}  // namespace shardwright
