#pragma once

#include <ATen/record_function.h>

#include <memory>
#include <string_view>

// Where the time of communication shows: in torch.profiler, and in a ledger.

namespace shardwright {

// "shardwright::<name> <detail>" in a profile, for as long as it lives.
class ProfileRange {
 public:
  explicit ProfileRange(std::string_view name, std::string_view detail = {});

 private:
  at::RecordFunction record_{at::RecordScope::USER_SCOPE};
};

// While it lives, it adds up how long communication holds up its thread and autograd's. On an
// accelerator that is the time for which the current stream stands still.
class WaitLedger {
 public:
  struct Seconds {
    double communication = 0;
    // Spent waiting for other stages of a pipeline.
    double bubbles = 0;
  };

  // There can be only one at a time.
  explicit WaitLedger(c10::Device device);
  ~WaitLedger();
  WaitLedger(const WaitLedger&) = delete;
  WaitLedger& operator=(const WaitLedger&) = delete;

  Seconds seconds() const;

  // Its life goes into the ledger, if there is one and no other entry of this thread is open.
  class Entry {
   public:
    explicit Entry(double Seconds::* account = &Seconds::communication);
    ~Entry();
    Entry(const Entry&) = delete;
    Entry& operator=(const Entry&) = delete;

   private:
    struct Open;
    std::unique_ptr<Open> open_;
  };
};

}  // namespace shardwright
