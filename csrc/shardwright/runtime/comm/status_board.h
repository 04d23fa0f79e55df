#pragma once

#include <c10/util/intrusive_ptr.h>

#include <chrono>
#include <optional>
#include <string>
#include <vector>

namespace c10d {
class Store;
}

namespace shardwright {

// Makes a line for each different text, such as "rank 0: ..." or "ranks [1, 2]: ...".
std::string list_by_rank(const std::vector<int>& ranks, const std::vector<std::string>& texts);

// Holds what each rank is stuck in. It lives in the job's store, which still answers when a
// process group no longer does. Any method may throw or block if the store's host is gone.
class StatusBoard {
 public:
  // Nothing else may use `store`: a connection that waits for a key holds up all its other
  // requests.
  StatusBoard(int rank, int rank_count, const c10::intrusive_ptr<c10d::Store>& store);
  ~StatusBoard();
  StatusBoard(const StatusBoard&) = delete;
  StatusBoard& operator=(const StatusBoard&) = delete;

  // An empty status withdraws the last one. `progress` is for other ranks, and not for people.
  void post(const std::string& status, const std::string& progress = "");
  // Posts the status of a rank that is ending with an error.
  void post_exit(const std::string& reason, const std::string& progress = "");
  bool has_any_exit();
  void post_deadlock();
  bool has_deadlock();
  // Counts `added` more ranks as having come to `place`, and returns how many have.
  int64_t count_arrivals(const std::string& place, int added);
  // True for the first rank of the job that asks about `topic`.
  bool claim(const std::string& topic);
  // Lists what every rank has posted.
  std::string summary();
  std::vector<std::string> progress_of_all();

  // Gives the job's one account of its failure, which the first rank to ask writes after `grace`.
  std::string agree_on_report(const std::string& headline, std::chrono::milliseconds grace);

 private:
  struct Connection;

  std::vector<std::string> read_posts();

  int rank_;
  int rank_count_;
  std::unique_ptr<Connection> connection_;
};

}  // namespace shardwright
