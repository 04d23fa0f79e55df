#include "shardwright/runtime/sharding/watched_tensor.h"

namespace shardwright {
namespace {

class WatchedImpl final : public c10::TensorImpl {
 public:
  WatchedImpl(const c10::TensorImpl& source, const c10::VariableVersion& version,
              bool allow_metadata_change, c10::VariableVersion writes)
      : TensorImpl(source.key_set(), source.dtype(), source.device()), writes_(std::move(writes)) {
    copy_tensor_metadata(&source, this, version, allow_metadata_change);
  }

  c10::intrusive_ptr<c10::TensorImpl> shallow_copy_and_detach(
      const c10::VariableVersion& version, bool allow_metadata_change) const override {
    const bool is_fresh = version.unique() && &version != &version_counter();
    return c10::make_intrusive<WatchedImpl>(*this, is_fresh ? writes_ : version,
                                            allow_metadata_change, writes_);
  }

  c10::intrusive_ptr<c10::TensorImpl> shallow_copy_and_detach(
      c10::VariableVersion&& version, bool allow_metadata_change) const override {
    const c10::VariableVersion taken = std::move(version);
    return shallow_copy_and_detach(taken, allow_metadata_change);
  }

 private:
  c10::VariableVersion writes_;
};

}  // namespace

at::Tensor watched_alias(const at::Tensor& tensor, const c10::VariableVersion& writes) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  // A device plug-in may rely on a class of its own.
  if (typeid(impl) != typeid(c10::TensorImpl)) return tensor.variable_data();
  return at::detail::make_tensor<WatchedImpl>(impl, c10::VariableVersion(0), false, writes);
}

}  // namespace shardwright
