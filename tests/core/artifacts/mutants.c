/* The tests have teeth: each fails on a copy of the core that a script in mutants/ has broken. */
#include <stdlib.h>

#include "tests/core/artifacts/files.h"

#define MUTANT(name) "'" BUILD_ROOT "/tests/mutants/" name "/run' "

/* Which symptom comes first depends on timing. Set-up runs the protocol too. */
static void check_caught(const char *command) {
  const char *symptoms =
      "wrong (result|error)|arrived wrong|set-up: timed out|"
      "ThreadSanitizer: (data race|heap)";
  char *output = output_of(command);
  CHECK_THAT(strstr(output, "0 passed, 1 failed") && count_matches(output, symptoms), "%s", output);
  free(output);
}

TEST(the_stress_test_fails_without_double_buffering) {
  check_caught(MUTANT("single_buffered") "stress");
}

TEST(the_stress_test_fails_without_the_wait_in_finish) {
  check_caught(MUTANT("hasty_finish") "stress");
}

TEST(a_stale_word_is_taken_if_ll_buffers_are_never_cleared) {
  check_caught(MUTANT("never_cleared") "stale");
}

TEST(freed_buffers_are_touched_if_a_failed_call_does_not_wait) {
  check_caught(MUTANT("late_peer_ignored") "every_step");
}
