/* The tests of this folder read the sources and what the build made of them. rules.mk says where
 * those are, in SOURCE_ROOT and BUILD_ROOT. */
#pragma once

#include "tests/core/support/harness.h"

/* Both return text that the caller frees. */
char *read_text(const char *path);
char *output_of(const char *command);

/* Of an extended regular expression, in which ^ and $ match at each line. */
unsigned count_matches(const char *text, const char *expression);
