#pragma once

#include <deque>
#include <mutex>

#include "shardwright/runtime/comm/side_stream.h"

namespace shardwright {

// Keeps in host memory what autograd saves on an accelerator. Tensors leave beside the forward
// pass, and come back ahead of the backward pass, which asks for them in about the reverse order.
class ActivationOffload {
 public:
  class Saved {
   public:
    explicit Saved(const at::Tensor& tensor);
    ~Saved();
    Saved(const Saved&) = delete;
    Saved& operator=(const Saved&) = delete;

   private:
    friend ActivationOffload;
    void start_return();

    // Gives a shard the layout, or a plain tensor the strides, that it had.
    std::function<at::Tensor(at::Tensor)> restore_;
    c10::Device device_;
    at::Tensor on_host_;
    // While it is on its way, in either direction.
    at::Tensor on_device_;
    HostCopy copy_;
    std::weak_ptr<Saved> previous_;
  };

  std::shared_ptr<Saved> save(const at::Tensor& tensor);
  at::Tensor load(Saved& saved);
  // Ends a forward pass, after which nothing that it has saved stays on the device.
  void finish_saving();

 private:
  void limit_leaving(size_t most_bytes);

  std::mutex mutex_;
  std::deque<std::shared_ptr<Saved>> leaving_;
  size_t leaving_bytes_ = 0;
  std::weak_ptr<Saved> last_;
};

}  // namespace shardwright
