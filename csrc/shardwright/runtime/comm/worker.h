#pragma once

#include <condition_variable>
#include <deque>
#include <future>
#include <mutex>
#include <thread>

namespace shardwright {

// A thread that runs tasks in the order given. Those that have not begun when it ends are dropped.
class Worker {
 public:
  Worker() : thread_([this] { serve(); }) {}
  ~Worker() {
    {
      const std::scoped_lock lock(mutex_);
      is_ending_ = true;
    }
    wake_.notify_one();
    thread_.join();
  }
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  std::shared_future<void> run(std::function<void()> task) {
    const std::scoped_lock lock(mutex_);
    wake_.notify_one();
    return tasks_.emplace_back(std::move(task)).get_future();
  }

 private:
  void serve() {
    while (true) {
      std::unique_lock lock(mutex_);
      wake_.wait(lock, [&] { return is_ending_ || !tasks_.empty(); });
      if (is_ending_) return;
      std::packaged_task<void()> task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      task();
    }
  }

  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<std::packaged_task<void()>> tasks_;
  bool is_ending_ = false;
  std::thread thread_;
};

}  // namespace shardwright
