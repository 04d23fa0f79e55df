#pragma once

#include "shardwright/runtime/dispatch/decision.h"
#include "shardwright/runtime/kernels/counter_random.h"

// Random numbers are a function of a key and an element's global position, so they do not depend on
// the layout, and a rank makes only its own. Each operator draws its key from PyTorch's CPU
// generator, which seeding sets and recomputation restores.

namespace shardwright {

// Takes "name.overload".
LocalKernel find_random_kernel(const std::string& name);

// Draws a new key, and says where in its sequence a tensor of this shape begins.
CounterStream draw_stream(Invocation& call, at::IntArrayRef shape);

// Doubles in (0, 1) for the first result's shard. Each call draws a new key.
at::Tensor uniform_shard(Invocation& call, const Decision& decision);

// Runs any other random operator on whole tensors, with the same seed on every rank.
void run_with_agreed_seed(Invocation& call);

// Keys the random operators of one micro-batch of a step. Ranks have agreed on `seed`, so they need
// not compare each key. A sample gets the same numbers in any micro-batch, replica or stage.
class MicroBatchRandomness {
 public:
  // `rows` are the micro-batch's positions in the whole batch.
  MicroBatchRandomness(uint64_t seed, Range rows) : seed_(seed), rows_(rows) {}

  // Recomputation repeats the draw from PyTorch's generator, and so gets the same key again.
  uint64_t key_for(uint64_t draw);
  // How many keys the forward pass has used. A stage sets it for the operators that it skips.
  uint64_t key_count = 0;
  Range rows() const { return rows_; }

 private:
  uint64_t seed_;
  Range rows_;
  std::unordered_map<uint64_t, uint64_t> keys_;
};

// Keys a plain call of a model, and its recomputation, as a step with one micro-batch would be.
// That holds while the result lives, wherever the generator has been given this seed's mark.
std::shared_ptr<MicroBatchRandomness> key_plain_call(uint64_t seed, int64_t rows);
// Returns that of the plain call whose mark the generator has, if no step is running.
std::shared_ptr<MicroBatchRandomness> plain_call_randomness();

}  // namespace shardwright
