#include "shardwright/runtime/experts/row_moves.h"

#include <ATen/Functions.h>
#include <torch/csrc/autograd/custom_function.h>

#include <numeric>

#include "shardwright/runtime/comm/purpose.h"
#include "shardwright/runtime/comm/record.h"

namespace shardwright {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// A linear move of rows, and its transpose.
struct RowMove : torch::CustomClassHolder {
  using Function = std::function<at::Tensor(const at::Tensor&)>;
  RowMove(Function own_there, Function own_back)
      : there(std::move(own_there)), back(std::move(own_back)) {}

  Function there;
  Function back;
};

struct MovedRows : torch::autograd::Function<MovedRows> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& rows,
                            const c10::intrusive_ptr<RowMove>& move) {
    context->saved_data["move"] = at::IValue::make_capsule(move);
    return move->there(rows);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const auto saved = context->saved_data["move"].toCapsule();
    const auto& move = static_cast<const RowMove&>(*saved);
    return {apply(gradients[0], c10::make_intrusive<RowMove>(move.back, move.there)), {}};
  }
};

at::Tensor moved_rows(const at::Tensor& rows, RowMove::Function there, RowMove::Function back) {
  return MovedRows::apply(rows, c10::make_intrusive<RowMove>(std::move(there), std::move(back)));
}

RowMove::Function taking(const at::Tensor& order) {
  return [order](const at::Tensor& rows) { return rows.index_select(0, order); };
}

RowMove::Function putting(const at::Tensor& order) {
  return [order](const at::Tensor& rows) {
    const at::Tensor places =
        at::empty_like(order).index_copy_(0, order, at::arange(order.numel(), order.options()));
    return rows.index_select(0, places);
  };
}

// What the two nodes of an exchange share. They use it once in each pass.
class RowsInFlight {
 public:
  explicit RowsInFlight(RowExchange exchange) : exchange_(std::move(exchange)) {}
  RowsInFlight(const RowsInFlight&) = delete;
  RowsInFlight& operator=(const RowsInFlight&) = delete;
  // A pass that has raised must not free memory that is still being written.
  ~RowsInFlight() {
    try {
      if (wait_) wait_();
    } catch (const std::exception&) {
      return;
    }
  }

  void start(const at::Tensor& rows, bool is_reversed) {
    TORCH_CHECK(!wait_, "two passes cannot run through one call of a layer of experts at once");
    const RowExchange exchange = is_reversed ? exchange_.reversed() : exchange_;
    const PurposeScope purpose({"the tokens of experts"});
    if (exchange.recorded_rows) {
      announce_collective("all_to_all", exchange.group->ranks(),
                          *exchange.recorded_rows * rows.size(1) * rows.element_size());
    }
    const RoundOfCollective round;
    const int64_t count = std::reduce(exchange.received.begin(), exchange.received.end());
    place_ = at::empty({count, rows.size(1)}, rows.options());
    // The history of the rows may lead back to this object.
    const auto going = rows.detach().contiguous().split_with_sizes(exchange.sent);
    const auto coming = place_.split_with_sizes(exchange.received);
    std::vector<Message> outgoing;
    std::vector<Message> incoming;
    for (int other = 0; other < std::ssize(exchange.ranks); ++other) {
      if (other == exchange.own) continue;
      Group::add_message(outgoing, exchange.ranks[other], going[other]);
      Group::add_message(incoming, exchange.ranks[other], coming[other]);
    }
    wait_ = exchange.group->start_exchange("all_to_all", outgoing, incoming, going[exchange.own]);
    coming[exchange.own].copy_(going[exchange.own]);
  }

  at::Tensor finish() {
    std::exchange(wait_, {})();
    return std::exchange(place_, {});
  }

 private:
  RowExchange exchange_;
  at::Tensor place_;
  Wait wait_;
};

}  // namespace

at::Tensor permuted_rows(const at::Tensor& rows, const at::Tensor& order) {
  return moved_rows(rows, taking(order), putting(order));
}

at::Tensor restored_rows(const at::Tensor& rows, const at::Tensor& order) {
  return moved_rows(rows, putting(order), taking(order));
}

at::Tensor repeated_rows(const at::Tensor& rows, int64_t count, const at::Tensor& order) {
  return moved_rows(rows, taking(order.floor_divide(count)),
                    [count, put = putting(order)](const at::Tensor& copies) {
                      return put(copies).unflatten(0, {copies.size(0) / count, count}).sum(1);
                    });
}

// Starting and finishing are each other's transposes, and an empty ticket joins their nodes.
// Autograd runs later nodes first, so the backward pass has the same work between the two.
std::function<at::Tensor()> start_row_exchange(const at::Tensor& rows, RowExchange exchange) {
  const auto flight = std::make_shared<RowsInFlight>(std::move(exchange));
  const auto starting = [flight](bool is_reversed) -> RowMove::Function {
    return [flight, is_reversed](const at::Tensor& going) {
      flight->start(going, is_reversed);
      return at::empty({0}, going.options());
    };
  };
  const auto finishing = [flight](const at::Tensor& /*ticket*/) { return flight->finish(); };
  return [ticket = moved_rows(rows, starting(false), finishing), finishing, back = starting(true)] {
    return moved_rows(ticket, finishing, back);
  };
}

}  // namespace shardwright
