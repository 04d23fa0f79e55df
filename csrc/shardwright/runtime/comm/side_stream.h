#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

// Work that an accelerator does beside its computation.

namespace shardwright {

// Each has a stream of its own, so that none waits behind another.
enum class SideWork : uint8_t { kUpload, kDownload, kReceive };

c10::Stream side_stream(c10::Device device, SideWork work);
c10::Stream current_stream(c10::Device device);

// Keeps a tensor's memory from being reused until `stream` has done what it was given before the
// tensor was freed.
void keep_for_stream(const at::Tensor& tensor, const c10::Stream& stream);

// A copy between the host and a device. It starts after all that the current stream has been given,
// and overlaps what follows if the host's memory is pinned. The caller keeps the device's tensor
// until it has waited, or calls `keep_for_stream`. Within the host it copies at once.
class HostCopy {
 public:
  HostCopy() = default;
  HostCopy(const at::Tensor& target, const at::Tensor& source);

  const std::optional<c10::Stream>& stream() const { return stream_; }
  // Makes the current stream wait for it.
  void wait_on_device() const;
  void wait_on_host() const;

 private:
  std::optional<c10::Stream> stream_;
  std::shared_ptr<c10::Event> end_;
};

}  // namespace shardwright
