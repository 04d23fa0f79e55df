#pragma once

#include <deque>

#include "shardwright/runtime/pipeline/stage_message.h"

namespace shardwright {

enum class PipelineTransport : uint8_t {
  kPlain,    // single sends and receives in the pipeline's group
  kBatched,  // the same, but those that stand together in a program start as one batch
  kEdges,    // a group for each pair of neighbours
};

// Carries messages between the ranks of one pipeline.
//
// Payloads match by order alone, and headers go over the host. On CPUs a receive is posted before
// its size is known: both ends give the same *capacity*, and whatever exceeds it follows the
// header. An accelerator's host runs ahead of its device, so there a receive waits for the header
// and its size.
class StageTransport {
 public:
  struct Posting {
    int peer = 0;
    // Tells apart the transfers of one step.
    int id = 0;
    int64_t capacity = 0;
    std::string description;
    // Nothing for a receive.
    std::optional<PackedStageMessage> sent;
  };
  struct Delivery {
    StageMessage message;
    int64_t payload_bytes = 0;
  };

  // Every rank of the pipeline constructs it, and for kEdges every rank of the job.
  StageTransport(const DeviceMesh& own_mesh, const std::vector<int>& ranks,
                 const std::vector<int>& rank_of_stage, PipelineTransport transport);

  bool uses_capacities() const { return mesh_.device().is_cpu(); }

  // Starts transfers that stand together in a program, and does not wait for them.
  void post(const std::vector<Posting>& postings);
  // A rehearsal gives the message that is to arrive.
  Delivery take(int id, const PackedStageMessage* pretended = nullptr);
  // Waits until all that has been sent has left.
  void finish();

 private:
  struct Expected {
    int peer = 0;
    std::string description;
    at::Tensor envelope;
    at::Tensor payload;
    Wait header_arrival;
    Wait payload_arrival = [] {};
  };

  // A payload, and the transfer that it belongs to.
  using Payloads = std::vector<std::pair<PointToPoint, int>>;

  void start_payloads(const Payloads& payloads);
  // Starts the receives up to the transfer `last`, or all. Nothing later may start before them.
  void start_unsized_receives(std::optional<int> last);
  void make_edge_groups(const std::vector<int>& ranks, const std::vector<int>& rank_of_stage);
  void send_on_host(const Posting& posting, const PackedStageMessage& packed);
  Wait start_on_host(bool sends, int peer, int tag, const at::Tensor& data,
                     const std::string& description) const;

  const DeviceMesh& mesh_;
  PipelineTransport transport_;
  const Group& host_;
  // By peer.
  std::map<int, const Group*> groups_;
  std::map<int, Expected> expected_;
  std::deque<int> unsized_;
  std::deque<Wait> payloads_leaving_;
  std::vector<Wait> headers_leaving_;
};

}  // namespace shardwright
