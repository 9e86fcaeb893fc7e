#include "base/text.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/numbers.h"

static _Thread_local tccl_text last_error;
static _Thread_local bool last_error_is_common;

#define APPEND_ARGUMENTS(text, format)                                                      \
  do {                                                                                      \
    size_t used = strlen((text)->chars);                                                    \
    va_list arguments;                                                                      \
    va_start(arguments, format);                                                            \
    (void)vsnprintf((text)->chars + used, sizeof((text)->chars) - used, format, arguments); \
    va_end(arguments);                                                                      \
  } while (0)

void tccl_append(tccl_text *text, const char *format, ...) { APPEND_ARGUMENTS(text, format); }

void tccl_append_ranks(tccl_text *text, uint32_t ranks) {
  const char *lead = ranks & (ranks - 1) ? "ranks " : "rank ";
  TCCL_FOR_RANKS(rank, ranks) {
    tccl_append(text, "%s%u", lead, rank);
    lead = ", ";
  }
}

tccl_status tccl_error(tccl_status status, const char *format, ...) {
  tccl_text message = {""};
  APPEND_ARGUMENTS(&message, format);
  last_error = message;
  last_error_is_common = false;
  return status;
}

tccl_status tccl_common_error(const char *cause) {
  tccl_status status = tccl_error(TCCL_FAILED, "%s", cause);
  last_error_is_common = true;
  return status;
}

bool tccl_last_error_is_common(void) { return last_error_is_common; }

tccl_status tccl_system_error(const char *action) {
  char meaning[128];
  return tccl_error(TCCL_FAILED, "%s: %s", action, strerror_r(errno, meaning, sizeof meaning));
}

const char *tccl_last_error(void) { return last_error.chars; }

void tccl_log(const char *format, ...) {
  tccl_text line = {""};
  APPEND_ARGUMENTS(&line, format);
  (void)fprintf(stderr, "%s\n", line.chars);
}

tccl_status tccl_require_unused(const char *name, const void *first, size_t bytes) {
  unsigned char any = 0;
  for (size_t b = 0; b < bytes; b++) any |= ((const unsigned char *)first)[b];
  TCCL_REQUIRE(!any, "the %s has fields that tccl " TCCL_VERSION " does not know; they must be 0",
               name);
  return TCCL_OK;
}
