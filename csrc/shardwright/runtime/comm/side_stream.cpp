#include "shardwright/runtime/comm/side_stream.h"

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <map>
#include <mutex>

namespace shardwright {

c10::Stream side_stream(c10::Device device, SideWork work) {
  static std::mutex mutex;
  static std::map<std::tuple<c10::DeviceType, c10::DeviceIndex, SideWork>, c10::Stream> streams;
  const std::scoped_lock lock(mutex);
  const std::tuple key(device.type(), device.index(), work);
  if (!streams.contains(key))
    streams.emplace(key, c10::impl::VirtualGuardImpl(device.type()).getNewStream(device, 0));
  return streams.at(key);
}

c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

void keep_for_stream(const at::Tensor& tensor, const c10::Stream& stream) {
  c10::impl::VirtualGuardImpl(stream.device_type())
      .recordDataPtrOnStream(tensor.storage().data_ptr(), stream);
}

HostCopy::HostCopy(const at::Tensor& target, const at::Tensor& source) {
  const c10::Device device = (target.is_cpu() ? source : target).device();
  if (device.is_cpu()) {
    target.copy_(source);
    return;
  }
  const c10::Stream stream =
      side_stream(device, target.is_cpu() ? SideWork::kDownload : SideWork::kUpload);
  c10::Event start(device.type());
  start.record(current_stream(device));
  start.block(stream);
  const c10::StreamGuard guard(stream);
  target.copy_(source, /*non_blocking=*/true);
  end_ = std::make_shared<c10::Event>(device.type());
  end_->record(stream);
  stream_ = stream;
}

void HostCopy::wait_on_device() const {
  if (stream_) end_->block(current_stream(stream_->device()));
}

void HostCopy::wait_on_host() const {
  if (stream_) end_->synchronize();
}

}  // namespace shardwright
