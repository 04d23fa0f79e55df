#include "shardwright/runtime/comm/status_board.h"

#include <numeric>
#include <thread>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "shardwright/core/layout/mesh.h"

namespace shardwright {
namespace {

// It ends a status, and the progress follows.
constexpr char kEndOfStatus = '\0';

std::string status_key(int rank) { return "status/" + std::to_string(rank); }

}  // namespace

std::string list_by_rank(const std::vector<int>& ranks, const std::vector<std::string>& texts) {
  std::map<std::string, std::vector<int>> ranks_by_text;
  for (size_t index = 0; index < ranks.size(); ++index)
    ranks_by_text[texts[index]].push_back(ranks[index]);
  std::string list;
  for (size_t index = 0; index < ranks.size(); ++index) {
    const std::vector<int>& same = ranks_by_text[texts[index]];
    if (same[0] != ranks[index]) continue;
    list += same.size() == 1 ? "\n  rank " + std::to_string(same[0])
                             : "\n  ranks " + describe_ranks(same);
    list += ": " + texts[index];
  }
  return list;
}

struct StatusBoard::Connection {
  c10::intrusive_ptr<c10d::Store> store;

  // `get` alone would wait for the key.
  std::string read(const std::string& key) const {
    return store->check({key}) ? store->get_to_str(key) : "";
  }

  // Takes two requests if every key exists, and halves the list to find those that do not.
  void read_all(const std::vector<std::string>& keys, std::vector<std::string>& values) const {
    if (store->check(keys)) {
      for (const auto& value : store->multiGet(keys))
        values.emplace_back(value.begin(), value.end());
    } else if (keys.size() == 1) {
      values.emplace_back();
    } else {
      const auto middle = keys.begin() + std::ssize(keys) / 2;
      read_all({keys.begin(), middle}, values);
      read_all({middle, keys.end()}, values);
    }
  }
};

StatusBoard::StatusBoard(int rank, int rank_count, const c10::intrusive_ptr<c10d::Store>& store)
    : rank_(rank), rank_count_(rank_count), connection_(std::make_unique<Connection>(store)) {
  // With every rank's key in place, a summary can read them all at once.
  post("");
}

StatusBoard::~StatusBoard() = default;

void StatusBoard::post(const std::string& status, const std::string& progress) {
  connection_->store->set(status_key(rank_), status + kEndOfStatus + progress);
}

void StatusBoard::post_exit(const std::string& reason, const std::string& progress) {
  post(reason, progress);
  connection_->store->set("exit", "");
}

bool StatusBoard::has_any_exit() { return connection_->store->check({"exit"}); }

void StatusBoard::post_deadlock() { connection_->store->set("deadlock", ""); }

bool StatusBoard::has_deadlock() { return connection_->store->check({"deadlock"}); }

int64_t StatusBoard::count_arrivals(const std::string& place, int added) {
  return connection_->store->add("arrivals/" + place, added);
}

bool StatusBoard::claim(const std::string& topic) {
  return connection_->store->add("claim/" + topic, 1) == 1;
}

std::vector<std::string> StatusBoard::read_posts() {
  std::vector<std::string> keys(rank_count_);
  for (int rank = 0; rank < rank_count_; ++rank) keys[rank] = status_key(rank);
  std::vector<std::string> posts;
  connection_->read_all(keys, posts);
  return posts;
}

std::vector<std::string> StatusBoard::progress_of_all() {
  std::vector<std::string> posts = read_posts();
  for (std::string& post : posts) post.erase(0, post.rfind(kEndOfStatus) + 1);
  return posts;
}

std::string StatusBoard::summary() {
  std::vector<int> ranks(rank_count_);
  std::iota(ranks.begin(), ranks.end(), 0);
  std::vector<std::string> statuses = read_posts();
  for (std::string& status : statuses) {
    status.resize(std::min(status.size(), status.rfind(kEndOfStatus)));
    if (status.empty()) status = "not in a Shardwright call: busy elsewhere, finished, or killed";
  }
  return list_by_rank(ranks, statuses);
}

std::string StatusBoard::agree_on_report(const std::string& headline,
                                         std::chrono::milliseconds grace) {
  constexpr auto kPause = std::chrono::milliseconds(50);
  const bool writes = claim("report");
  // The writer may die too, so the others wait for it only so long.
  const auto deadline = std::chrono::steady_clock::now() + (writes ? 1 : 3) * grace;
  while (std::chrono::steady_clock::now() < deadline) {
    if (std::string report = connection_->read("report"); !report.empty()) return report;
    std::this_thread::sleep_for(kPause);
  }
  std::string report = headline + summary();
  if (!writes) return report;
  connection_->store->set("report", report);
  // This process may host the store, and the others need a moment to read.
  std::this_thread::sleep_for(4 * kPause);
  return report;
}

}  // namespace shardwright
