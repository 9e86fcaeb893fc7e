// What concerns the process as a whole: forks, and its exit status.
#pragma once

#include <list>
#include <string>

namespace tccl::process {

// Differs between a process and its forked child. Unlike getpid(), it costs no system call.
unsigned generation();

// A number that no other thread of this process has, or has had.
uint64_t thread_number();

[[noreturn]] void end_on(const std::string &failure);

// Until it is collected, a process that would exit with status 0 exits with 1.
class UncollectedFailure {
 public:
  explicit UncollectedFailure(const std::string &message);
  void collect();

 private:
  std::list<std::string>::iterator entry_;
};

}  // namespace tccl::process
