#include "csrc/torch/process.h"

#include <pthread.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <mutex>

namespace tccl::process {
namespace {

unsigned forks = 0;

struct Failures {
  unsigned generation = process::generation();
  std::mutex mutex;
  std::list<std::string> messages;
};

// After the interpreter has ended, and so has closed the program's files.
void fail_exit(int status, void *context) {
  auto &failures = *static_cast<Failures *>(context);
  if (status != EXIT_SUCCESS || failures.generation != generation()) return;
  const std::scoped_lock lock(failures.mutex);
  if (failures.messages.empty()) return;
  std::ignore = std::fflush(nullptr);
  end_on(failures.messages.front());
}

Failures &failures() {
  static Failures *current = nullptr;  // never freed: it is read at exit
  static std::mutex making;
  const std::scoped_lock lock(making);
  if (current == nullptr || current->generation != generation()) {
    current = new Failures;
    on_exit(fail_exit, current);
  }
  return *current;
}

}  // namespace

unsigned generation() {
  [[maybe_unused]] static const int once = pthread_atfork(nullptr, nullptr, [] { ++forks; });
  return forks;
}

uint64_t thread_number() {
  static std::atomic<uint64_t> threads = 0;
  thread_local const uint64_t number = ++threads;
  return number;
}

void end_on(const std::string &failure) {
  std::cerr << "tccl: ending the process, since nothing has collected this error "
               "(TCCL_EXIT_AFTER_S=0 turns that off): " +
                   failure + "\n";
  std::_Exit(EXIT_FAILURE);
}

UncollectedFailure::UncollectedFailure(const std::string &message) {
  Failures &all = failures();
  const std::scoped_lock lock(all.mutex);
  entry_ = all.messages.insert(all.messages.end(), message);
}

void UncollectedFailure::collect() {
  Failures &all = failures();
  const std::scoped_lock lock(all.mutex);
  all.messages.erase(entry_);
}

}  // namespace tccl::process
