#include "transfer/worker.h"

#include <csignal>
#include <thread>

namespace dtr::transfer {

std::future<void> Worker::submit(std::function<void()> job) {
  const std::scoped_lock lock(queue_->mutex);
  if (!queue_->has_thread) {
    std::thread([queue = queue_] { drain(*queue); }).detach();
    queue_->has_thread = true;
  }
  return queue_->jobs.emplace_back(std::move(job)).get_future();
}

void Worker::drain(Queue& queue) {
  // A write beyond the process's limit on files then fails, where it would end the process.
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGXFSZ);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);

  std::unique_lock lock(queue.mutex);
  while (!queue.jobs.empty()) {
    std::packaged_task<void()> job = std::move(queue.jobs.front());
    queue.jobs.pop_front();
    lock.unlock();
    job();
    lock.lock();
  }
  queue.has_thread = false;
}

}  // namespace dtr::transfer
